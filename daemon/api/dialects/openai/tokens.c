/* The body is read as a completion's. The defaults of generation_config.json don't apply, here or
 * in vLLM: a trainer has to know the distribution that its samples came from. */
#include "api/dialects/openai/tokens.h"

#include <string.h>

#include "api/dialects/openai/logprobs.h"
#include "api/dialects/openai/members.h"
#include "api/dialects/openai/request.h"
#include "api/dialects/unsupported.h"
#include "base/memory.h"

struct tokens_state {
    bool with_text;
};

/* ---- The body */

static const struct unsupported_field unsupported_in_body[] = {
    {"features", {0}},
    {"content_parts", {"[]"}},
    {"return_prompt_features", {"false"}},
    {"encode_media_fragment", {0}},
    {"return_sample_support", {"false"}},
    {0},
};

static const struct unsupported_field unsupported_in_sampling[] = {
    {"echo", {"false"}},
    {"extra_args", {"{}"}},
    {"prompt_logprob_token_ids", {0}},
    {"trace_decode_token_ids", {0}},
    {0},
};

/* What a completion has beside its sampling parameters. */
static const char *const outer_fields[] = {
    "model",          "request_id",       "cache_salt",         "priority",           "stream",
    "stream_options", "return_token_ids", "kv_transfer_params", "ec_transfer_params", "adapter_id",
    "lora_path",      "lora_request",     "merged_adapters",
};

static bool read_output_mode(const json_t *body, struct tokens_state *state, struct error *err)
{
    const char *field = "output_mode", *mode = "tokens";
    if (!json_read_string(body, field, &mode, err))
        return false;
    state->with_text = strcmp(mode, "text") == 0;
    return state->with_text || strcmp(mode, "tokens") == 0 ||
           fail_field(err, field, "output_mode must be \"tokens\" or \"text\"");
}

static bool parse(const json_t *body, struct generation_request *request, struct error *err)
{
    json_t *ids = json_field(body, "token_ids"), *sampling = json_field(body, "sampling_params");
    if (!json_array_size(ids))
        return fail_field(err, "token_ids", "token_ids must be an array of at least one token id");
    if (!json_is_object(sampling))
        return fail_field(err, "sampling_params", "sampling_params must be an object");
    if (!unsupported_refuse(body, unsupported_in_body, err) ||
        !unsupported_refuse(sampling, unsupported_in_sampling, err) ||
        !read_output_mode(body, request->dialect_state, err))
        return false;

    json_t *completion = json_copy(sampling);
    json_object_set_new(completion, "prompt", json_pack("[O]", ids));
    for (size_t i = 0; i < COUNT_OF(outer_fields); i++) {
        json_t *value = json_field(body, outer_fields[i]);
        json_object_set(completion, outer_fields[i], value ? value : json_null());
    }
    request->lorax_defaults = false;
    bool ok = openai_parse_completion(completion, request, err);
    json_decref(completion); /* The request has its own copy. */
    request->input.field = "token_ids";
    request->return_versions = true;
    request->max_tokens_shrinks = true; /* As in vLLM. SkyRL sends one limit for every turn. */
    if (!request->max_tokens_field)
        request->max_tokens = REST_OF_CONTEXT;
    return ok;
}

/* ---- The reply */

static json_t *envelope(const struct generation *generation, json_t *choices)
{
    const struct tokens_state *state = generation->state;
    return json_pack("{s:s, s:s, s:I, s:o, s:o}", "request_id", generation->id, "output_mode",
                     state->with_text ? "text" : "tokens", "created",
                     (json_int_t)generation->created_s, "model", json_text(generation->model_name),
                     "choices", choices);
}

static json_t *choice_json(const struct generation *generation, const struct piece *piece)
{
    const struct tokens_state *state = generation->state;
    json_t *object = json_pack(
        "{s:i, s:o*, s:o, s:n, s:n}", "index", (int)piece->choice->index, "text",
        state->with_text ? json_bytes(piece->text, piece->text_length) : NULL, "logprobs",
        (state->with_text ? openai_chat_logprobs : openai_token_logprobs)(generation, piece),
        "routed_experts", "sampling_mask");
    openai_add_token_ids(object, piece);
    openai_add_ending(generation, object, piece->choice);
    return object;
}

static const struct reply_form form = {envelope, choice_json};

static json_t *whole_reply(const struct generation *generation, const struct piece *pieces)
{
    json_t *reply = openai_whole_reply(&form, generation, pieces);
    openai_add_prompt_details(generation, reply, pieces->choice);
    return reply;
}

static void write_piece(const struct generation *generation, const struct piece *piece,
                        struct buffer *out)
{
    const struct choice *choice = piece->choice;
    json_t *frame = openai_frame(&form, generation, choice, choice_json(generation, piece),
                                 choice_generated_tokens(choice));
    if (piece->first)
        openai_add_prompt_details(generation, frame, choice);
    generation_write_frame(out, frame);
}

static void write_end(const struct generation *generation, const struct error *err,
                      struct buffer *out)
{
    openai_end_stream(&form, generation, err, out);
}

const struct dialect openai_tokens = {
    parse,     whole_reply,           write_piece,
    write_end, .refuse = http_refuse, .state_bytes = sizeof(struct tokens_state)};
