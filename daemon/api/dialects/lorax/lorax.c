/* lorax.c - LoRAX's replies, whole and streamed. parameters.c reads the bodies. */
#include "api/dialects/lorax/lorax.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "api/dialects/lorax/parameters.h"
#include "api/generation/log.h"
#include "base/memory.h"
#include "base/os/clock.h"

/* ---- Errors */

struct failure_kind {
    int status;
    const char *type;
};

/* In LoRAX an adapter that can't be loaded is a failure to generate, whatever the cause. */
static struct failure_kind kind_of(const struct error *err)
{
    int status = http_status_of(err->code);
    if (status == 401 || status == 403)
        return (struct failure_kind){status, "authorization"};
    if (status == 429 || status == 503)
        return (struct failure_kind){status, "overloaded"};
    if (status == 400 && strcmp(err->field, "model") != 0)
        return (struct failure_kind){422, "validation"};
    return (struct failure_kind){424, "generation"};
}

static json_t *error_json(const struct error *err)
{
    return json_pack("{s:o, s:s}", "error", json_text(err->message), "error_type",
                     kind_of(err).type);
}

void lorax_refuse(struct exchange *exchange, const struct error *err)
{
    exchange_refuse(exchange, kind_of(err).status, error_json(err));
}

void lorax_refuse_unhealthy(struct exchange *exchange, const struct error *err)
{
    exchange_refuse(exchange, http_status_of(err->code),
                    json_pack("{s:s, s:s}", "error", "unhealthy", "error_type", "healthcheck"));
}

/* ---- Tokens */

static json_t *scored_token(const struct generation *generation, uint32_t id, json_t *logprob)
{
    size_t length;
    const char *bytes = tokenizer_bytes(generation->model.text.tokenizer, id, &length);
    return json_pack("{s:i, s:o, s:o}", "id", (int)id, "text", json_bytes(bytes, length), "logprob",
                     logprob);
}

/* A special token has its spelling, and any other what it added to the generated text. */
static json_t *token_json(const struct generation *generation, const struct choice *choice,
                          size_t index)
{
    const struct choice_token *token = &choice->tokens[index];
    bool special = tokenizer_is_special(generation->model.text.tokenizer, token->id);
    size_t end = index + 1 < choice->token_count ? token[1].first_byte : choice->text.length;
    json_t *object = scored_token(generation, token->id, json_finite(token->logprob));
    if (!special)
        json_object_set_new(
            object, "text",
            json_bytes(buffer_text(&choice->text) + token->first_byte, end - token->first_byte));
    json_object_set_new(object, "special", json_boolean(special));
    json_object_set_new(object, "skipped", json_false());
    if (token->top_count == 0)
        return object;
    json_t *alternatives = json_array();
    for (uint32_t i = 0; i < token->top_count; i++) {
        const struct token_logprob *top = &choice->tops[token->first_top + i];
        json_array_append_new(alternatives,
                              scored_token(generation, top->token, json_finite(top->logprob)));
    }
    json_object_set_new(object, "alternative_tokens", alternatives);
    return object;
}

static void add_tokens(json_t *details, const struct generation *generation,
                       const struct choice *choice)
{
    const struct token_list *prompt = &choice->prompt->tokens;
    json_t *prefill = json_array(), *tokens = json_array();
    for (size_t i = 0; choice->prompt_scores && i < prompt->count; i++)
        json_array_append_new(
            prefill, scored_token(generation, prompt->ids[i],
                                  i ? json_finite(choice->prompt_scores[i].logprob) : json_null()));
    for (size_t i = 0; i < choice->token_count; i++)
        json_array_append_new(tokens, token_json(generation, choice, i));
    json_object_set_new(details, "prefill", prefill);
    json_object_set_new(details, "tokens", tokens);
}

/* ---- Choices */

static json_t *generated_text(const struct generation *generation, const struct choice *choice)
{
    const json_t *inputs = json_array_get(generation->request.input.prompts, 0);
    struct buffer text = {0};
    if (generation->request.full_text)
        buffer_append(&text, json_string_value(inputs), json_string_length(inputs));
    buffer_append(&text, buffer_text(&choice->text), choice->text.length);
    json_t *value = json_bytes(buffer_text(&text), text.length);
    buffer_free(&text);
    return value;
}

/* LoRAX looks at the length first. */
static const char *finish_reason(const struct choice *choice)
{
    if (choice->finish == FINISH_LENGTH || choice->token_count == choice->max_tokens)
        return "length";
    return choice->finish == FINISH_STOP_STRING ? "stop_sequence" : "eos_token";
}

static json_t *summary_json(const struct choice *choice)
{
    const struct sampling *sampling = &choice->request->sampling;
    uint64_t seed_bits = sampling->seed + choice->index;
    json_t *seed = sampling->temperature > 0 ? json_unsigned(seed_bits) : json_null();
    return json_pack("{s:s, s:I, s:I, s:i, s:o}", "finish_reason", finish_reason(choice),
                     "prompt_tokens", (json_int_t)choice->prompt->tokens.count, "generated_tokens",
                     (json_int_t)choice->token_count, "skipped_tokens", 0, "seed", seed);
}

static double mean_logprob(const struct choice *choice)
{
    double sum = 0;
    for (size_t i = 0; i < choice->token_count; i++)
        sum += choice->tokens[i].logprob;
    return sum / (double)choice->token_count;
}

static const struct choice *best_choice(const struct generation *generation)
{
    const struct choice *best = generation->choices;
    for (size_t i = 1; i < generation->choice_count; i++)
        if (mean_logprob(&generation->choices[i]) > mean_logprob(best))
            best = &generation->choices[i];
    return best;
}

/* ---- Whole replies */

static json_t *other_choices(const struct generation *generation, const struct choice *best)
{
    json_t *others = json_array();
    for (size_t i = 0; i < generation->choice_count; i++) {
        const struct choice *choice = &generation->choices[i];
        if (choice == best)
            continue;
        json_t *other = summary_json(choice);
        add_tokens(other, generation, choice);
        json_object_set_new(other, "generated_text", generated_text(generation, choice));
        json_array_append_new(others, other);
    }
    return others;
}

static json_t *whole_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    const struct choice *best = best_choice(generation);
    json_t *reply = json_pack("{s:o}", "generated_text", generated_text(generation, best));
    if (!generation->request.logprobs)
        return reply;
    json_t *details = summary_json(best);
    add_tokens(details, generation, best);
    if (generation->choice_count > 1)
        json_object_set_new(details, "best_of_sequences", other_choices(generation, best));
    json_object_set_new(reply, "details", details);
    return reply;
}

static json_t *whole_reply_in_array(const struct generation *generation, const struct piece *pieces)
{
    return json_pack("[o]", whole_reply(generation, pieces));
}

static void add_headers(struct exchange *exchange, const struct models *models,
                        const struct generation *generation, const struct request_times *times)
{
    int64_t prompt = (int64_t)generation->usage.prompt_tokens;
    int64_t generated = (int64_t)best_choice(generation)->token_count;
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {
        {"x-prompt-tokens", prompt},
        {"x-generated-tokens", generated},
        {"x-total-tokens", prompt + generated},
        {"x-total-time", (clock_now_us() - exchange->arrived_us) / 1000},
        {"x-queue-time", (times->queue_us + times->load_us) / 1000},
        {"x-inference-time", (times->prefill_us + times->decode_us) / 1000},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        char text[24];
        snprintf(text, sizeof text, "%" PRId64, numbers[i].value);
        exchange_add_header(exchange, numbers[i].name, text);
    }
    exchange_add_header(exchange, "x-model-id", models->base->served_name);
    const char *asked = generation->request.model.name;
    if (!served_model_is_base(models, asked) && !generation->model.blend)
        exchange_add_header(exchange, "x-adapter-id", asked);
}

/* ---- Streams */

/* A piece without a token comes when the context ran out early. Its frame still needs one. */
static json_t *newest_token(const struct generation *generation, const struct piece *piece)
{
    if (piece->first_token < piece->choice->token_count)
        return token_json(generation, piece->choice, piece->first_token);
    return json_pack("{s:i, s:o, s:f, s:b, s:b}", "id", 0, "text",
                     json_bytes(piece->text, piece->text_length), "logprob", 0.0, "special",
                     piece->text_length == 0, "skipped", true);
}

static void write_piece(const struct generation *generation, const struct piece *piece,
                        struct buffer *out)
{
    const struct choice *choice = piece->choice;
    bool detailed = choice->finish && generation->request.logprobs;
    generation_write_frame(
        out,
        json_pack("{s:o, s:o, s:o}", "token", newest_token(generation, piece), "generated_text",
                  choice->finish ? generated_text(generation, choice) : json_null(), "details",
                  detailed ? summary_json(choice) : json_null()));
}

static void write_end(const struct generation *generation, const struct error *err,
                      struct buffer *out)
{
    (void)generation;
    if (err)
        generation_write_frame(out, error_json(err));
}

/* ---- The three ways in */

static bool parse_stream(const json_t *body, struct generation_request *request, struct error *err)
{
    request->stream = true;
    return lorax_read_request(body, request, err);
}

static bool parse_either(const json_t *body, struct generation_request *request, struct error *err)
{
    return json_read_bool(body, "stream", &request->stream, err) &&
           lorax_read_request(body, request, err);
}

#define LORAX_DIALECT(parse, reply)                                                               \
    {                                                                                             \
        parse, reply, write_piece, write_end, lorax_refuse, add_headers, .streams_refusals = true \
    }

const struct dialect lorax_generate = LORAX_DIALECT(lorax_read_request, whole_reply);
const struct dialect lorax_generate_stream = LORAX_DIALECT(parse_stream, whole_reply);
const struct dialect lorax_invoke = LORAX_DIALECT(parse_either, whole_reply_in_array);
