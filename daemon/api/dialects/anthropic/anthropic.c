/* anthropic.c - the Messages API's replies, whole and streamed. Each part is one content block. */
#include "api/dialects/anthropic/anthropic.h"

#include "api/dialects/anthropic/request.h"
#include "base/memory.h"

/* ---- Errors */

json_t *anthropic_error_json(const struct error *err, int status)
{
    static const struct {
        int status;
        const char *type;
    } types[] = {
        {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
        {429, "rate_limit_error"},     {503, "overloaded_error"}, {504, "timeout_error"},
        {413, "request_too_large"},
    };
    const char *type = status < 500 ? "invalid_request_error" : "api_error";
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].status == status)
            type = types[i].type;
    return json_pack("{s:s, s:{s:s, s:o}}", "type", "error", "error", "type", type, "message",
                     json_text(err->message));
}

void anthropic_refuse(struct exchange *exchange, const struct error *err)
{
    int status = http_status_of(err->code);
    if (status == 409) /* The anthropic package would try again at once, to no purpose. */
        exchange_add_header(exchange, "X-Should-Retry", "false");
    exchange_refuse(exchange, status, anthropic_error_json(err, status));
}

/* ---- What whole replies and streams share */

/* NULL unless the model wrote a whole object. */
static json_t *call_input(const struct part *call)
{
    struct error ignored;
    const char *text = buffer_text(&call->text);
    json_t *input = json_parse_exact(text, call->text.length, "input", &ignored);
    if (json_is_object(input) && !json_wide_number(input))
        return input;
    json_decref(input);
    return NULL;
}

static bool has_usable_call(const struct reply *reply)
{
    bool found = false;
    for (size_t i = 0; i < reply->count && !found; i++) {
        json_t *input = reply->parts[i].kind == PART_CALL ? call_input(&reply->parts[i]) : NULL;
        found = input != NULL;
        json_decref(input);
    }
    return found;
}

static json_t *ending_json(const struct choice *choice)
{
    const char *reason = "end_turn";
    if (choice->finish == FINISH_LENGTH || choice->finish == FINISH_REPETITION)
        reason = "max_tokens";
    else if (choice->finish == FINISH_STOP_STRING)
        reason = "stop_sequence";
    else if (has_usable_call(&choice->reply))
        reason = "tool_use";
    return json_pack("{s:s, s:O?}", "stop_reason", reason, "stop_sequence",
                     choice->finish == FINISH_STOP_STRING ? choice->stop_string : NULL);
}

/* Here the cached tokens are beside the input's, not among them. */
static json_t *usage_json(const struct token_usage *usage)
{
    return json_pack("{s:I, s:I, s:i, s:I, s:{s:I}}", "input_tokens",
                     (json_int_t)(usage->prompt_tokens - usage->cached_tokens),
                     "cache_read_input_tokens", (json_int_t)usage->cached_tokens,
                     "cache_creation_input_tokens", 0, "output_tokens",
                     (json_int_t)usage->generated_tokens, "output_tokens_details",
                     "thinking_tokens", (json_int_t)usage->reasoning_tokens);
}

static json_t *message_json(const struct generation *generation, json_t *content)
{
    return json_pack("{s:s+, s:s, s:s, s:o, s:o, s:n, s:n, s:o}", "id", "msg_", generation->id,
                     "type", "message", "role", "assistant", "model",
                     json_text(generation->model_name), "content", content, "stop_reason",
                     "stop_sequence", "usage", usage_json(&generation->usage));
}

static json_t *empty_block(const struct part *part)
{
    if (part->kind == PART_TEXT)
        return json_pack("{s:s, s:s}", "type", "text", "text", "");
    if (part->kind == PART_REASONING)
        return json_pack("{s:s, s:s, s:s}", "type", "thinking", "thinking", "", "signature", "");
    return json_pack("{s:s, s:s, s:o, s:{}}", "type", "tool_use", "id", part->id, "name",
                     json_text(part->name), "input");
}

/* Some clients drop thinking that has no signature. Nothing checks one that comes back. */
static const char *signature_of(const struct generation *generation)
{
    return generation->id;
}

/* ---- Whole replies */

/* A block's input must be an object, and an empty one would be run as if the model had meant it. */
static json_t *broken_call_block(const struct part *call)
{
    struct buffer text = {0};
    buffer_printf(&text, "%s ", call->name);
    buffer_append(&text, buffer_text(&call->text), call->text.length);
    json_t *block =
        json_pack("{s:s, s:o}", "type", "text", "text", json_bytes(text.data, text.length));
    buffer_free(&text);
    return block;
}

static json_t *whole_block(const struct generation *generation, const struct part *part)
{
    json_t *input = part->kind == PART_CALL ? call_input(part) : NULL;
    if (part->kind == PART_CALL && !input)
        return broken_call_block(part);
    json_t *block = empty_block(part);
    if (input)
        json_put(block, "input", input);
    else
        json_put(block, part->kind == PART_TEXT ? "text" : "thinking",
                 json_bytes(part->text.data, part->text.length));
    if (part->kind == PART_REASONING)
        json_put(block, "signature", json_string(signature_of(generation)));
    return block;
}

static json_t *whole_reply(const struct generation *generation, const struct piece *pieces)
{
    const struct reply *reply = &pieces->choice->reply;
    json_t *content = json_array();
    for (size_t i = 0; i < reply->count; i++)
        json_array_append_new(content, whole_block(generation, &reply->parts[i]));
    json_t *message = message_json(generation, content);
    json_object_update_new(message, ending_json(pieces->choice));
    return message;
}

/* ---- Streams */

static void write_block_event(struct buffer *out, const char *type, size_t index, const char *key,
                              json_t *value)
{
    json_t *event = json_pack("{s:s, s:I}", "type", type, "index", (json_int_t)index);
    if (key)
        json_put(event, key, value);
    translation_write_event(out, event);
}

static void write_delta(struct buffer *out, size_t index, const char *type, const char *key,
                        json_t *text)
{
    write_block_event(out, "content_block_delta", index, "delta",
                      json_pack("{s:s, s:o}", "type", type, key, text));
}

static void write_part_event(const struct generation *generation, const struct part_event *event,
                             struct buffer *out)
{
    static const struct {
        const char *type, *key;
    } deltas[] = {
        [PART_TEXT] = {"text_delta", "text"},
        [PART_REASONING] = {"thinking_delta", "thinking"},
        [PART_CALL] = {"input_json_delta", "partial_json"},
    };
    enum part_kind kind = event->part->kind;
    switch (event->step) {
    case PART_OPEN:
        write_block_event(out, "content_block_start", event->index, "content_block",
                          empty_block(event->part));
        break;
    case PART_DELTA:
        write_delta(out, event->index, deltas[kind].type, deltas[kind].key,
                    json_bytes(event->text, event->length));
        break;
    case PART_CLOSE:
        if (kind == PART_REASONING)
            write_delta(out, event->index, "signature_delta", "signature",
                        json_string(signature_of(generation)));
        write_block_event(out, "content_block_stop", event->index, NULL, NULL);
        break;
    }
}

static void write_piece(const struct generation *generation, const struct piece *piece,
                        struct buffer *out)
{
    if (piece->first)
        translation_write_event(out, json_pack("{s:s, s:o}", "type", "message_start", "message",
                                               message_json(generation, json_array())));
    struct reply_cursor cursor = piece->parts;
    for (struct part_event event; reply_next(&piece->choice->reply, &cursor, &event);)
        write_part_event(generation, &event, out);
}

static void write_end(const struct generation *generation, const struct error *err,
                      struct buffer *out)
{
    if (err) {
        translation_write_event(out, anthropic_error_json(err, http_status_of(err->code)));
        return;
    }
    translation_write_event(out, json_pack("{s:s, s:o, s:o}", "type", "message_delta", "delta",
                                           ending_json(generation->choices), "usage",
                                           usage_json(&generation->usage)));
    translation_write_event(out, json_pack("{s:s}", "type", "message_stop"));
}

const struct dialect anthropic_messages = {
    .parse = anthropic_parse,
    .whole_reply = whole_reply,
    .write_piece = write_piece,
    .write_end = write_end,
    .refuse = anthropic_refuse,
    .takes_defaults = true,
};

/* ---- Counting */

json_t *anthropic_count_tokens(const struct inference *inference, const struct caller *caller,
                               const json_t *body, struct error *err)
{
    struct translation translation = translation_start(body);
    json_t *reply = anthropic_translate(body, &translation, err)
                        ? translation_count_tokens(&translation, inference, caller, err)
                        : NULL;
    translation_free(&translation);
    return reply;
}
