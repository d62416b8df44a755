/* openai.c - OpenAI's replies, whole and streamed, and the list of models. request.c reads the
 * bodies. */
#include "api/dialects/openai/openai.h"

#include "api/dialects/openai/logprobs.h"
#include "api/dialects/openai/members.h"
#include "api/dialects/openai/request.h"
#include "api/dialects/openai/structure.h"
#include "base/memory.h"

/* ---- What completions and chat share */

static bool is_chat(const struct generation *generation)
{
    return generation->request.input.messages != NULL;
}

static json_t *envelope(const struct generation *generation, json_t *choices)
{
    bool chat = is_chat(generation);
    const char *object = !chat                        ? "text_completion"
                         : generation->request.stream ? "chat.completion.chunk"
                                                      : "chat.completion";
    return json_pack("{s:s+, s:s, s:I, s:o, s:o}", "id", chat ? "chatcmpl-" : "cmpl-",
                     generation->id, "object", object, "created", (json_int_t)generation->created_s,
                     "model", json_text(generation->model_name), "choices", choices);
}

/* A whole reply's message, or a stream's delta. */
static json_t *message_json(const struct generation *generation, const struct piece *piece)
{
    bool stream = generation->request.stream;
    struct buffer thought = {0};
    reply_join(&piece->choice->reply, piece->parts, PART_REASONING, &thought);
    json_t *calls = openai_tool_calls(piece);
    json_t *reasoning = thought.length ? json_bytes(thought.data, thought.length)
                        : generation->syntax.thinking && !stream ? json_null()
                                                                 : NULL;
    json_t *text = (calls || thought.length) && piece->text_length == 0
                       ? json_null()
                       : json_bytes(piece->text, piece->text_length);
    buffer_free(&thought);
    return json_pack("{s:s*, s:o, s:o*, s:o*}", "role", stream ? NULL : "assistant", "content",
                     text, "reasoning", reasoning, "tool_calls", calls);
}

static json_t *choice_json(const struct generation *generation, const struct piece *piece)
{
    int index = (int)piece->choice->index;
    json_t *object;
    if (!is_chat(generation)) {
        object = json_pack("{s:i, s:o, s:o}", "index", index, "text",
                           json_bytes(piece->text, piece->text_length), "logprobs",
                           openai_completion_logprobs(generation, piece));
        if (piece->first)
            openai_add_prompt_details(generation, object, piece->choice);
    } else {
        object = json_pack(
            "{s:i, s:o, s:o}", "index", index, generation->request.stream ? "delta" : "message",
            message_json(generation, piece), "logprobs", openai_chat_logprobs(generation, piece));
    }
    openai_add_ending(generation, object, piece->choice);
    if (generation->request.return_token_ids)
        openai_add_token_ids(object, piece);
    return object;
}

static const struct reply_form form = {envelope, choice_json};

/* ---- Whole replies */

static json_t *whole_reply(const struct generation *generation, const struct piece *pieces)
{
    json_t *reply = openai_whole_reply(&form, generation, pieces);
    if (is_chat(generation))
        openai_add_prompt_details(generation, reply, pieces->choice);
    return reply;
}

/* ---- Streams */

static void write_piece(const struct generation *generation, const struct piece *piece,
                        struct buffer *out)
{
    const struct choice *choice = piece->choice;
    if (is_chat(generation) && piece->first) {
        json_t *role =
            json_pack("{s:i, s:{s:s, s:s}, s:n, s:n}", "index", (int)choice->index, "delta", "role",
                      "assistant", "content", "", "logprobs", "finish_reason");
        json_t *opening = openai_frame(&form, generation, choice, role, 0);
        openai_add_prompt_details(generation, opening, choice);
        generation_write_frame(out, opening);
    }
    generation_write_frame(out,
                           openai_frame(&form, generation, choice, choice_json(generation, piece),
                                        choice_generated_tokens(choice)));
}

static void write_end(const struct generation *generation, const struct error *err,
                      struct buffer *out)
{
    openai_end_stream(&form, generation, err, out);
}

const struct dialect openai_completions = {
    openai_parse_completion, whole_reply,           write_piece, write_end,
    .refuse = http_refuse,   .takes_defaults = true};
const struct dialect openai_chat = {openai_parse_chat,     whole_reply,
                                    write_piece,           write_end,
                                    .refuse = http_refuse, .takes_defaults = true};

/* ---- Models */

static json_t *model_card(const char *name, int64_t created_ms, const char *root,
                          const char *parent, json_t *context)
{
    return json_pack("{s:o, s:s, s:I, s:s, s:o, s:o, s:o, s:[]}", "id", json_text(name), "object",
                     "model", "created", (json_int_t)created_ms / 1000, "owned_by", "lorad", "root",
                     json_text(root), "parent", json_text(parent), "max_model_len", context,
                     "permission");
}

/* A source is a path, a repository or the names in a merge, which only administrators may know. */
static const char *root_for(const struct caller *caller, const char *name, const char *source)
{
    return caller->is_admin ? source : name;
}

static json_t *base_card(const struct inference *inference, const struct caller *caller,
                         const char *name)
{
    return model_card(name, inference->models.started_ms,
                      root_for(caller, name, inference->models.base->source), NULL,
                      json_integer(inference->models.context));
}

json_t *openai_list_models(const struct inference *inference, const struct caller *caller,
                           const json_t *body, struct error *err)
{
    (void)body, (void)err;
    const struct base_model *base = inference->models.base;
    json_t *cards = json_pack("[o]", base_card(inference, caller, base->served_name));
    for (char *const *name = base->other_names; name && *name; name++)
        json_array_append_new(cards, base_card(inference, caller, *name));
    struct adapter_list list = catalog_list(inference->models.catalog, caller_adapters(caller));
    for (size_t i = 0; i < list.count; i++) {
        const struct adapter_row *row = &list.rows[i];
        if (!row->live || row->disabled || row->needs_rebase || row->restricted)
            continue;
        json_t *card =
            model_card(row->name, row->added_ms, root_for(caller, row->name, row->source),
                       base->served_name, json_null());
        if (row->content->head.task != TASK_GENERATE)
            json_put(card, "task", json_string(task_names[row->content->head.task]));
        json_array_append_new(cards, card);
    }
    adapter_list_free(&list);
    return json_pack("{s:s, s:o}", "object", "list", "data", cards);
}

json_t *openai_show_model(const struct inference *inference, const struct caller *caller,
                          const json_t *body, struct error *err)
{
    json_t *list = openai_list_models(inference, caller, NULL, err), *card, *found = NULL;
    const json_t *name = json_field(body, "name");
    size_t i;
    json_array_foreach (json_field(list, "data"), i, card)
        if (!found && json_equal(json_field(card, "id"), name))
            found = json_incref(card);
    json_decref(list);
    if (!found)
        error_set(err, ERR_NOT_FOUND, "model", "there is no model named '%.200s'",
                  json_string_value(name));
    return found;
}
