#include "api/generation/preparation.h"

#include <stdlib.h>

#include "api/generation/tasks.h"
#include "base/memory.h"

/* Starts the refusal of a request that is too long. LiteLLM falls back to another model on it. */
#define CONTEXT_MESSAGE "This model's maximum context length is %u tokens. "

/* ---- Tokens that the request names */

static bool read_stop_tokens(struct generation *generation, struct error *err)
{
    const struct generation_request *request = &generation->request;
    const struct served_model *model = &generation->model;
    if (json_array_size(request->stop_token_ids) > MAX_STOP_TOKENS)
        return fail_field(err, "stop_token_ids", "stop_token_ids can have at most %d items",
                          MAX_STOP_TOKENS);
    for (uint32_t i = 0; i < model->text.end_token_count && !request->ignore_eos; i++)
        if (model->text.end_tokens[i] < model->vocab)
            token_list_add(&generation->stop_tokens, model->text.end_tokens[i]);
    return !request->stop_token_ids || token_ids_read(request->stop_token_ids, "stop_token_ids",
                                                      model->vocab, &generation->stop_tokens, err);
}

static bool read_allowed_tokens(struct generation *generation, struct error *err)
{
    const char *field = "allowed_token_ids";
    const json_t *ids = generation->request.allowed_token_ids;
    if (!ids)
        return true;
    if (!token_ids_read(ids, field, generation->model.vocab, &generation->allowed_tokens, err))
        return false;
    if (json_array_size(ids) == 0 || json_array_size(ids) > generation->model.vocab)
        return fail_field(err, field, "%s must have from 1 to %u items", field,
                          generation->model.vocab);
    return true;
}

static bool check_biases(const struct generation *generation, struct error *err)
{
    const struct generation_request *request = &generation->request;
    for (size_t i = 0; i < request->bias_count; i++)
        if (request->biases[i].token >= generation->model.vocab)
            return fail_field(err, "logit_bias", "logit_bias: %u is not a token id from 0 to %u",
                              request->biases[i].token, generation->model.vocab - 1);
    return true;
}

/* ---- Reasoning, tool calls and grammars */

/* A forced tool call wins over a response format, and a response format over optional calls,
 * unless the dialect lets the model choose. */
static bool looks_for_calls(const struct generation_request *request)
{
    bool may_choose = request->calls_beside_schema && request->grammar.kind == GRAMMAR_SCHEMA &&
                      !request->input.continue_final_message;
    return request->tool_choice == TOOL_CHOICE_FORCED ||
           (request->tool_choice == TOOL_CHOICE_AUTO && (!request->grammar.kind || may_choose));
}

/* Without a marker, an answer could be taken for a call. */
static void allow_calls_beside_schema(struct generation_request *request,
                                      struct tool_settings *calls)
{
    if (!*calls->format->marker) {
        calls->format = NULL;
        return;
    }
    json_t *schema = request->grammar.value;
    calls->leading = true;
    request->grammar =
        tool_format_answer_grammar(calls->format, calls->tools, schema, !calls->only_one);
    json_decref(schema);
}

static void prepare_tools(struct generation_request *request, struct reply_syntax *syntax)
{
    bool forced = request->tool_choice == TOOL_CHOICE_FORCED;
    const struct tool_format *format = syntax->tools.format;
    syntax->tools.format = format || !forced ? format : tool_format_plain();
    syntax->tools.forced = forced;
    syntax->tools.only_one = !request->parallel_tool_calls || request->tool_name;
    if (!forced && format && request->grammar.kind) {
        allow_calls_beside_schema(request, &syntax->tools);
    } else if (!forced && format && tools_have_strict(request->input.tools)) {
        request->grammar = tool_format_strict_grammar(format, request->input.tools);
        request->grammar_field = "tools";
    }
    if (!forced)
        return;
    json_decref(request->grammar.value);
    request->grammar = tool_format_grammar(syntax->tools.format, request->input.tools,
                                           request->tool_name, !syntax->tools.only_one);
    request->grammar_field = "tools";
}

static bool prepare_structure(struct generation *generation, const struct inference *inference,
                              struct error *err)
{
    struct generation_request *request = &generation->request;
    struct reply_syntax *syntax = &generation->syntax;
    const struct model_text *text = &generation->model.text;
    if (request->input.messages && text->tokenizer)
        *syntax =
            reply_syntax_choose(text->chat, inference->thinking_format, inference->tool_format,
                                looks_for_calls(request) ? request->input.tools : NULL);
    prepare_tools(request, syntax);
    syntax->hides_reasoning = request->hides_reasoning;
    syntax->bound = request->grammar.kind && request->grammar.kind != GRAMMAR_MARKED;
    if (syntax->bound && request->grammar.kind != GRAMMAR_LIST && syntax->thinking &&
        syntax->thinking->has_channels && !request->input.continue_final_message)
        request->grammar.lead = CHANNELS_ANSWER_LEAD;
    return constraints_prepare(&generation->constraints, request, &generation->model, syntax,
                               &generation->stop_tokens, inference->grammars, err);
}

/* ---- Prompts and choices */

static bool fit_output(const struct generation *generation, size_t prompt_tokens, uint32_t context,
                       uint32_t *max_tokens, struct error *err)
{
    const struct generation_request *request = &generation->request;
    const char *field = request->input.field, *max_field = request->max_tokens_field;
    if (prompt_tokens == 0)
        return fail_field(err, field, "%s has no tokens", field);
    if (prompt_tokens + (request->max_tokens > 0) > context)
        return fail_field(err, field, CONTEXT_MESSAGE "%s has %zu tokens%s. Shorten it, or set %s",
                          context, field, prompt_tokens,
                          request->pooling.values ? "" : ", which leaves no room for a reply",
                          request->input.truncate_field);
    uint32_t room = context - (uint32_t)prompt_tokens;
    if (request->max_tokens > room && max_field && !request->max_tokens_shrinks)
        return fail_field(err, max_field,
                          CONTEXT_MESSAGE "The prompt has %zu, so %s can be at most %u, not %u",
                          context, prompt_tokens, max_field, room, request->max_tokens);
    *max_tokens = MIN(request->max_tokens, MIN(room, generation->longest_reply));
    if (request->min_tokens > *max_tokens)
        return fail_field(err, "min_tokens", "min_tokens is %u, and the reply can have at most %u",
                          request->min_tokens, *max_tokens);
    return true;
}

static bool check_total(const struct generation *generation, struct error *err)
{
    const struct generation_request *request = &generation->request;
    uint64_t tokens = generation->usage.prompt_tokens * request->samples;
    if (tokens > MAX_REQUEST_TOKENS)
        return fail_field(err, request->input.field,
                          "the choices' prompts have more than %u tokens in all; split the request",
                          MAX_REQUEST_TOKENS);
    if (tokens * (1 + generation_request_prompt_tops(request)) > MAX_ECHOED_SCORES)
        return fail_field(err, request->prompt_logprobs ? "prompt_logprobs" : "logprobs",
                          "the prompts' logprobs would score more than %u tokens and "
                          "alternatives; split the request",
                          MAX_ECHOED_SCORES);
    return true;
}

static bool add_prompt(struct generation *generation, uint32_t context, struct error *err)
{
    const struct generation_request *request = &generation->request;
    size_t index = generation->prompt_count++;
    struct prompt *prompt = &generation->prompts[index];
    uint32_t max_tokens;
    if (!prompt_encode(&request->input, index, &generation->model, prompt, err) ||
        !fit_output(generation, prompt->tokens.count, context, &max_tokens, err))
        return false;
    generation->usage.prompt_tokens += prompt->tokens.count;
    if (!check_total(generation, err))
        return false;

    for (uint32_t sample = 0; sample < request->samples; sample++) {
        struct choice *choice = &generation->choices[generation->choice_count];
        *choice = (struct choice){
            .index = (uint32_t)generation->choice_count++,
            .request = request,
            .prompt = prompt,
            .max_tokens = max_tokens,
        };
        choice_start(choice, generation->model.text.tokenizer, &generation->constraints,
                     &generation->syntax);
    }
    return true;
}

static bool check_copies(const struct generation_request *request, size_t choices,
                         struct error *err)
{
    size_t stop_bytes = 0;
    for (size_t i = 0; i < json_array_size(request->stop_strings); i++)
        stop_bytes += json_string_length(json_array_get(request->stop_strings, i));
    const struct {
        const char *field, *unit;
        size_t count;
    } lists[] = {
        {"stop", "bytes", stop_bytes},
        {"logit_bias", "tokens", request->bias_count},
        {"allowed_token_ids", "tokens", json_array_size(request->allowed_token_ids)},
    };
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (choices * lists[i].count > MAX_COPIED_ITEMS)
            return fail_field(err, lists[i].field,
                              "%s has %zu %s for each of %zu choices, and the limit is %u in all; "
                              "split the request",
                              lists[i].field, lists[i].count, lists[i].unit, choices,
                              MAX_COPIED_ITEMS);
    return true;
}

static bool add_prompts(struct generation *generation, uint32_t context, struct error *err)
{
    struct generation_request *request = &generation->request;
    size_t count = prompt_input_count(&request->input);
    if (count * request->samples > MAX_CHOICES)
        return fail_field(err, request->input.field,
                          "%zu prompts with n = %u make more than %d choices; split the request",
                          count, request->samples, MAX_CHOICES);
    if (!check_copies(request, count * request->samples, err))
        return false;
    if (request->input.truncate == REST_OF_CONTEXT)
        request->input.truncate =
            context - (request->max_tokens < context ? request->max_tokens : 1);
    generation->prompts = xcalloc(count, sizeof *generation->prompts);
    generation->choices = xcalloc(count * request->samples, sizeof *generation->choices);
    while (generation->prompt_count < count)
        if (!add_prompt(generation, context, err))
            return false;
    return true;
}

/* ---- The stages */

static enum stage read_request(struct generation *generation, const struct inference *inference,
                               const struct dialect *dialect, struct error *err)
{
    static const enum stage after[] = {
        [MODEL_SELECTED] = STAGE_ENCODE,
        [MODEL_NEEDS_HUB] = STAGE_FETCH,
        [MODEL_REFUSED] = STAGE_FAILED,
    };
    struct generation_request *request = &generation->request;
    *request = request_defaults_start(&inference->defaults, dialect->takes_defaults);
    request->model.caller = generation->caller;
    request->dialect_state = generation->state;
    if (dialect->start_state)
        dialect->start_state(generation->state, inference);
    if (!dialect->parse(generation->body, request, err))
        return STAGE_FAILED;
    model_query_read_session(generation->body, &request->model);
    prompt_input_add_defaults(&request->input, inference->template_variables);
    return after[served_model_select(&inference->models, &request->model, &generation->model, err)];
}

static enum stage fetch_model(struct generation *generation, const struct inference *inference,
                              struct error *err)
{
    bool ok = served_model_fetch(&inference->models, &generation->request.model,
                                 generation->hung_up, &generation->model, err);
    return ok ? STAGE_ENCODE : STAGE_FAILED;
}

static void fill_defaults(struct generation *generation, const struct request_defaults *defaults,
                          const struct dialect *dialect)
{
    struct generation_request *request = &generation->request;
    const struct selection *selection = &generation->model.selection;
    const struct sampling_defaults *own =
        selection->count ? &selection_heaviest(selection)->defaults : NULL;
    if (dialect->takes_defaults)
        request_defaults_fill(defaults, own, generation->body, request);
    generation->longest_reply = request_defaults_longest_reply(
        defaults, own, !dialect->takes_defaults || request->max_tokens != REST_OF_CONTEXT);
}

static enum stage encode_request(struct generation *generation, const struct inference *inference,
                                 const struct dialect *dialect, struct error *err)
{
    struct generation_request *request = &generation->request;
    if (!task_check(generation, dialect, err) ||
        !served_model_load(&inference->models, &request->model, &generation->model, err) ||
        (dialect->fit_model && !dialect->fit_model(generation, inference, err)))
        return STAGE_FAILED;
    fill_defaults(generation, &inference->defaults, dialect);
    const char *name = request->model.name;
    generation->model_name =
        served_model_is_base(&inference->models, name) ? inference->models.base->served_name : name;
    if (json_array_size(request->stop_strings) > 0 &&
        !served_model_check_tokenizer(&generation->model, "stop", err))
        return STAGE_FAILED;
    bool ok = read_stop_tokens(generation, err) && read_allowed_tokens(generation, err) &&
              check_biases(generation, err) && prepare_structure(generation, inference, err) &&
              add_prompts(generation, inference->models.context, err);
    return ok ? STAGE_READY : STAGE_FAILED;
}

enum stage generation_prepare(struct generation *generation, enum stage stage,
                              const struct inference *inference, const struct dialect *dialect,
                              struct error *err)
{
    switch (stage) {
    case STAGE_READ:
        return read_request(generation, inference, dialect, err);
    case STAGE_FETCH:
        return fetch_model(generation, inference, err);
    case STAGE_ENCODE:
        return encode_request(generation, inference, dialect, err);
    default:
        return stage;
    }
}

bool generation_has_grammar(const struct generation *generation)
{
    const struct generation_request *request = &generation->request;
    return request->grammar.kind || request->tool_choice == TOOL_CHOICE_FORCED ||
           (request->tool_choice == TOOL_CHOICE_AUTO && tools_have_strict(request->input.tools));
}

void generation_free(struct generation *generation)
{
    for (size_t i = 0; i < generation->choice_count; i++)
        choice_free(&generation->choices[i]);
    for (size_t i = 0; i < generation->prompt_count; i++)
        token_list_free(&generation->prompts[i].tokens);
    constraints_free(&generation->constraints);
    json_decref(generation->request.grammar.value);
    free(generation->choices);
    free(generation->prompts);
    token_list_free(&generation->stop_tokens);
    token_list_free(&generation->allowed_tokens);
    served_model_free(&generation->model);
    prompt_input_free(&generation->request.input);
    free(generation->request.biases);
    json_decref(generation->request.stop_strings);
    json_decref(generation->request.respelled);
    json_decref(generation->body);
}
