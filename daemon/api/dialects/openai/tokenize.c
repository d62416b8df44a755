#include "api/dialects/openai/tokenize.h"

#include "api/dialects/lorax/lorax.h"
#include "api/dialects/openai/input.h"
#include "api/dialects/openai/spelling.h"
#include "base/memory.h"
#include "text/chat/chat.h"
#include "text/output/detokenizer.h"

static bool resolve_model(const struct inference *inference, const struct caller *caller,
                          const json_t *body, struct served_model *model, struct error *err)
{
    struct model_query query = {.caller = caller};
    model_query_read_session(body, &query);
    return json_read_string(body, "model", &query.name, err) &&
           served_model_resolve(&inference->models, &query, model, err) &&
           served_model_check_tokenizer(model, "model", err);
}

static bool read_input(const struct inference *inference, const json_t *body,
                       struct prompt_input *input, struct error *err)
{
    if (json_field(body, "messages")) {
        bool ok = openai_read_messages(body, input, err);
        prompt_input_add_defaults(input, inference->template_variables);
        return ok;
    }
    if (!json_is_string(json_field(body, "prompt")))
        return fail_field(err, "prompt", "prompt must be a string, unless there are messages");
    return openai_read_prompts(body, input, err);
}

static json_t *spellings_json(const struct tokenizer *tokenizer, const struct token_list *tokens)
{
    json_t *array = json_array();
    for (size_t i = 0; i < tokens->count; i++) {
        size_t length;
        const char *spelling = tokenizer_spelling(tokenizer, tokens->ids[i], &length);
        json_array_append_new(array, json_bytes(spelling, length));
    }
    return array;
}

json_t *answer_tokenize(const struct inference *inference, const struct caller *caller,
                        const json_t *body, struct error *err)
{
    if (json_field(body, "inputs"))
        return lorax_tokenize(inference, caller, body, err);
    struct served_model model = {0};
    struct prompt_input input = {0};
    struct prompt prompt = {0};
    bool spelled = false;
    json_t *reply = NULL, *fields = openai_respell(body, false);
    if (resolve_model(inference, caller, fields, &model, err) &&
        read_input(inference, fields, &input, err) &&
        json_read_bool(fields, "return_token_strs", &spelled, err) &&
        prompt_encode(&input, 0, &model, &prompt, err) &&
        (!spelled || token_ids_check_spellable(&prompt.tokens, input.field, err)))
        reply =
            json_pack("{s:I, s:I, s:o, s:o}", "count", (json_int_t)prompt.tokens.count,
                      "max_model_len", (json_int_t)inference->models.context, "tokens",
                      token_ids_json(&prompt.tokens), "token_strs",
                      spelled ? spellings_json(model.text.tokenizer, &prompt.tokens) : json_null());
    token_list_free(&prompt.tokens);
    prompt_input_free(&input);
    json_decref(fields);
    served_model_free(&model);
    return reply;
}

static bool check_decoded_size(const struct tokenizer *tokenizer, const struct token_list *tokens,
                               struct error *err)
{
    size_t size_bytes = 0;
    for (size_t i = 0, length = 0; i < tokens->count; i++, size_bytes += length)
        tokenizer_bytes(tokenizer, tokens->ids[i], &length);
    return size_bytes <= MAX_PROMPT_BYTES ||
           fail_field(err, "tokens", "tokens stand for %s of text, and the limit is %s",
                      size_text(size_bytes).text, size_text(MAX_PROMPT_BYTES).text);
}

json_t *answer_detokenize(const struct inference *inference, const struct caller *caller,
                          const json_t *body, struct error *err)
{
    struct served_model model = {0};
    struct token_list tokens = {0};
    json_t *reply = NULL;
    if (resolve_model(inference, caller, body, &model, err) &&
        token_ids_read(json_field(body, "tokens"), "tokens", model.vocab, &tokens, err) &&
        check_decoded_size(model.text.tokenizer, &tokens, err)) {
        struct buffer text = {0};
        detokenize(model.text.tokenizer, tokens.ids, tokens.count, (struct detokenizer_options){0},
                   &text);
        reply = json_pack("{s:o}", "prompt", json_bytes(buffer_text(&text), text.length));
        buffer_free(&text);
    }
    token_list_free(&tokens);
    served_model_free(&model);
    return reply;
}

json_t *answer_tokenizer_info(const struct inference *inference, const struct caller *caller,
                              const json_t *body, struct error *err)
{
    static const char *const names[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    (void)caller, (void)body;
    const struct chat *chat = inference->models.base->text.chat;
    if (!chat) {
        error_set(err, ERR_NOT_FOUND, "", "the model has no tokenizer");
        return NULL;
    }
    json_t *reply = json_pack("{s:o, s:I}", "chat_template", json_text(chat_template_source(chat)),
                              "model_max_length", (json_int_t)inference->models.context);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        json_object_set_new(reply, names[i], json_text(chat_special_token(chat, names[i])));
    return reply;
}
