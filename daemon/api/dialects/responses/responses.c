/* responses.c - response objects and the events of their streams. Each part is one output item. */
#include "api/dialects/responses/responses.h"

#include <stdio.h>
#include <string.h>

#include "api/dialects/responses/request.h"
#include "api/dialects/translation.h"
#include "base/os/clock.h"

static const struct {
    const char *id_prefix;
    const char *delta_event, *done_event;
} kinds[] = {
    [PART_TEXT] = {"msg", "response.output_text.delta", "response.output_text.done"},
    [PART_REASONING] = {"rs", "response.reasoning_text.delta", "response.reasoning_text.done"},
    [PART_CALL] = {"fc", "response.function_call_arguments.delta",
                   "response.function_call_arguments.done"},
};

/* ---- Items */

static bool was_cut_short(const struct choice *choice)
{
    return choice->finish == FINISH_LENGTH || choice->finish == FINISH_REPETITION;
}

static json_t *text_of(const struct part *part)
{
    return json_bytes(buffer_text(&part->text), part->text.length);
}

static json_t *item_id(const struct response *response, const struct part *part, size_t index)
{
    char id[64];
    snprintf(id, sizeof id, "%s_%s%zu", kinds[part->kind].id_prefix, response->token, index);
    return json_string_nocheck(id);
}

/* Takes the text. */
static json_t *content_json(const struct part *part, json_t *text)
{
    if (part->kind == PART_REASONING)
        return json_pack("{s:s, s:o}", "type", "reasoning_text", "text", text);
    return json_pack("{s:s, s:o, s:[], s:[]}", "type", "output_text", "text", text, "annotations",
                     "logprobs");
}

static json_t *empty_item(const struct response *response, const struct part *part, size_t index)
{
    json_t *item;
    if (part->kind == PART_TEXT)
        item = json_pack("{s:s, s:s, s:[]}", "type", "message", "role", "assistant", "content");
    else if (part->kind == PART_REASONING)
        item = json_pack("{s:s, s:[], s:[]}", "type", "reasoning", "summary", "content");
    else
        item = json_pack("{s:s, s:s, s:o, s:s}", "type", "function_call", "call_id", part->id,
                         "name", json_text(part->name), "arguments", "");
    json_put(item, "id", item_id(response, part, index));
    json_put(item, "status", json_string("in_progress"));
    return item;
}

static json_t *whole_item(const struct generation *generation, size_t index)
{
    const struct choice *choice = generation->choices;
    const struct part *part = &choice->reply.parts[index];
    json_t *item = empty_item(generation->state, part, index);
    if (part->kind == PART_CALL)
        json_put(item, "arguments", text_of(part));
    else
        json_array_append_new(json_field(item, "content"), content_json(part, text_of(part)));
    bool is_last_text = part->kind != PART_CALL && index + 1 == choice->reply.count;
    bool cut = !part->closed || part->cut || (is_last_text && was_cut_short(choice));
    json_put(item, "status", json_string(cut ? "incomplete" : "completed"));
    return item;
}

static json_t *output_json(const struct generation *generation)
{
    json_t *output = json_array();
    for (size_t i = 0; i < generation->choices->reply.count; i++)
        json_array_append_new(output, whole_item(generation, i));
    return output;
}

/* ---- Response objects, without the request's settings */

static json_t *response_json(const struct generation *generation, const char *status,
                             json_t *output)
{
    const struct response *response = generation->state;
    return json_pack("{s:s+, s:s, s:I, s:o, s:s, s:o, s:n, s:n, s:n}", "id", "resp_",
                     response->token, "object", "response", "created_at",
                     (json_int_t)generation->created_s, "model", json_text(generation->model_name),
                     "status", status, "output", output, "error", "incomplete_details", "usage");
}

static json_t *usage_json(const struct token_usage *usage)
{
    json_int_t input = (json_int_t)usage->prompt_tokens;
    json_int_t output = (json_int_t)usage->generated_tokens;
    return json_pack("{s:I, s:{s:I, s:i}, s:I, s:{s:I}, s:I}", "input_tokens", input,
                     "input_tokens_details", "cached_tokens", (json_int_t)usage->cached_tokens,
                     "cache_write_tokens", 0, "output_tokens", output, "output_tokens_details",
                     "reasoning_tokens", (json_int_t)usage->reasoning_tokens, "total_tokens",
                     input + output);
}

static void store_response(const struct generation *generation, const json_t *finished)
{
    struct response *response = generation->state;
    struct buffer *items = &response->conversation;
    const json_t *output = json_field(finished, "output");
    for (size_t i = 0; i < json_array_size(output); i++) {
        json_append(items, json_array_get(output, i));
        buffer_append_byte(items, ',');
    }
    if (json_array_size(output) == 0) /* Some templates insist that the roles alternate. */
        buffer_append_text(items, "{\"role\":\"assistant\",\"content\":\"\"},");
    struct buffer texts[STORED_TEXTS] = {
        [STORED_CONVERSATION] = *items, [STORED_SETTINGS] = response->settings_text};
    json_append(&texts[STORED_RESPONSE], finished);
    response_store_put(response->store, &generation->caller->key.secret_digest,
                       json_string_value(json_field(finished, "id")), texts, clock_now_us());
    buffer_free(&texts[STORED_RESPONSE]);
}

/* It is stored before the client hears of its end, so that the next request finds it. */
static json_t *finish_response(const struct generation *generation)
{
    const struct response *response = generation->state;
    bool cut = was_cut_short(generation->choices);
    json_t *finished =
        response_json(generation, cut ? "incomplete" : "completed", output_json(generation));
    if (cut)
        json_put(finished, "incomplete_details", json_pack("{s:s}", "reason", "max_output_tokens"));
    json_put(finished, "usage", usage_json(&generation->usage));
    if (response->is_stored)
        store_response(generation, finished);
    return finished;
}

static json_t *whole_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    const struct response *response = generation->state;
    json_t *finished = finish_response(generation);
    json_object_update(finished, response->settings);
    return finished;
}

/* ---- Streams */

static json_t *new_event(struct response *response, const char *type)
{
    return json_pack("{s:s, s:I}", "type", type, "sequence_number", response->events++);
}

/* Takes the object, and joins the settings to it as text: they may be megabytes of tools. */
static void write_response_event(struct response *response, const char *type, json_t *object,
                                 struct buffer *out)
{
    const struct buffer *settings = &response->settings_text;
    buffer_printf(out,
                  "event: %s\ndata: {\"type\":\"%s\",\"sequence_number\":%" JSON_INTEGER_FORMAT
                  ",\"response\":",
                  type, type, response->events++);
    json_append(out, object);
    out->data[out->length - 1] = ',';
    buffer_append(out, settings->data + 1, settings->length - 1);
    buffer_append_text(out, "}\n\n");
    json_decref(object);
}

static void write_item_event(struct response *response, const char *type, size_t index,
                             json_t *item, struct buffer *out)
{
    json_t *event = new_event(response, type);
    json_put_count(event, "output_index", index);
    json_put(event, "item", item);
    translation_write_event(out, event);
}

/* An event about what is inside an item. Takes the value. */
static void write_inner_event(struct response *response, const char *type,
                              const struct part_event *at, const char *key, json_t *value,
                              struct buffer *out)
{
    json_t *event = new_event(response, type);
    json_put(event, "item_id", item_id(response, at->part, at->index));
    json_put_count(event, "output_index", at->index);
    if (at->part->kind != PART_CALL)
        json_put_count(event, "content_index", 0);
    json_put(event, key, value);
    if (at->part->kind == PART_TEXT && json_is_string(value))
        json_put(event, "logprobs", json_array());
    if (at->part->kind == PART_CALL && at->step == PART_CLOSE)
        json_put(event, "name", json_text(at->part->name));
    translation_write_event(out, event);
}

static void write_part_event(const struct generation *generation, const struct part_event *at,
                             struct buffer *out)
{
    struct response *response = generation->state;
    const struct part *part = at->part;
    bool is_call = part->kind == PART_CALL;
    switch (at->step) {
    case PART_OPEN:
        write_item_event(response, "response.output_item.added", at->index,
                         empty_item(response, part, at->index), out);
        if (!is_call)
            write_inner_event(response, "response.content_part.added", at, "part",
                              content_json(part, json_string("")), out);
        break;
    case PART_DELTA:
        write_inner_event(response, kinds[part->kind].delta_event, at, "delta",
                          json_bytes(at->text, at->length), out);
        break;
    case PART_CLOSE:
        write_inner_event(response, kinds[part->kind].done_event, at,
                          is_call ? "arguments" : "text", text_of(part), out);
        if (!is_call)
            write_inner_event(response, "response.content_part.done", at, "part",
                              content_json(part, text_of(part)), out);
        write_item_event(response, "response.output_item.done", at->index,
                         whole_item(generation, at->index), out);
        break;
    }
}

static void write_piece(const struct generation *generation, const struct piece *piece,
                        struct buffer *out)
{
    if (piece->first) {
        json_t *started = response_json(generation, "in_progress", json_array());
        write_response_event(generation->state, "response.created", json_incref(started), out);
        write_response_event(generation->state, "response.in_progress", started, out);
    }
    struct reply_cursor cursor = piece->parts;
    for (struct part_event event; reply_next(&piece->choice->reply, &cursor, &event);)
        write_part_event(generation, &event, out);
}

/* The openai package raises only on an event that has an `error` member. */
static void write_failure(const struct generation *generation, const struct error *err,
                          struct buffer *out)
{
    int status = http_status_of(err->code);
    const char *code = status == 429   ? "rate_limit_exceeded"
                       : status == 400 ? "invalid_prompt"
                                       : "server_error";
    json_t *cause = json_pack("{s:s, s:o}", "code", code, "message", json_text(err->message));
    json_t *event = new_event(generation->state, "error");
    json_object_update(event, cause);
    json_object_update_new(event, http_error_json(err, status));
    translation_write_event(out, event);
    json_t *failed = response_json(generation, "failed", output_json(generation));
    json_put(failed, "error", cause);
    write_response_event(generation->state, "response.failed", failed, out);
}

static void write_end(const struct generation *generation, const struct error *err,
                      struct buffer *out)
{
    if (err)
        write_failure(generation, err, out);
    else
        write_response_event(generation->state,
                             was_cut_short(generation->choices) ? "response.incomplete"
                                                                : "response.completed",
                             finish_response(generation), out);
}

/* ---- The dialect */

/* What the chat template has against the messages is about this dialect's `input`. */
static void refuse(struct exchange *exchange, const struct error *err)
{
    struct error own = *err;
    if (strcmp(err->field, "messages") == 0)
        snprintf(own.field, sizeof own.field, "input");
    http_refuse(exchange, &own);
}

static void start_state(void *state, const struct inference *inference)
{
    struct response *response = state;
    response->store = inference->responses;
}

static void free_state(void *state)
{
    struct response *response = state;
    buffer_free(&response->conversation);
    buffer_free(&response->settings_text);
    json_decref(response->settings);
}

const struct dialect openai_responses = {
    .parse = responses_parse,
    .whole_reply = whole_reply,
    .write_piece = write_piece,
    .write_end = write_end,
    .refuse = refuse,
    .state_bytes = sizeof(struct response),
    .start_state = start_state,
    .free_state = free_state,
    .takes_defaults = true,
};

/* ---- Counting */

json_t *responses_count_tokens(const struct inference *inference, const struct caller *caller,
                               const json_t *body, struct error *err)
{
    struct response response = {.store = inference->responses};
    struct translation translation = translation_start(body);
    json_t *count = responses_translate(body, caller, &response, &translation, err)
                        ? translation_count_tokens(&translation, inference, caller, err)
                        : NULL;
    if (count)
        json_put(count, "object", json_string("response.input_tokens"));
    translation_free(&translation);
    free_state(&response);
    return count;
}
