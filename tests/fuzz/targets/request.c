/* request.c - a `body` for a `route`, in a daemon that has two adapters and no engine.
 *
 * The bytes of `output` stand in for the model's tokens, so replies and tool calls are written too.
 * No input can name a path or reach a host: the caller is no administrator, nothing is imported on
 * demand, and an admin route's import is read and never started.
 */
#include <stdlib.h>
#include <string.h>

#include "adapters/import/import.h"
#include "api/access/keys.h"
#include "api/admin/answers.h"
#include "api/dialects/anthropic/anthropic.h"
#include "api/dialects/lorax/lorax.h"
#include "api/dialects/openai/openai.h"
#include "api/dialects/openai/tokenize.h"
#include "api/dialects/responses/responses.h"
#include "api/dialects/responses/store.h"
#include "api/generation/preparation.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text/utf8.h"
#include "control/imports/import_job.h"
#include "control/imports/uploads.h"
#include "tests/fuzz/input.h"

#define CONTEXT 512
#define TOOL_FORMATS 8
#define THINKING_FORMATS 7

static struct base_model served_base;
static struct inference inference;
static struct admin admin;

static void open_base(struct base_model *base)
{
    static struct model_config model;
    struct tokenizer *tokenizer;
    struct chat *chat;
    struct error err;
    char *folder = run_path("model");
    require(model_config_read(folder, NULL, &model, &err) &&
            tokenizer_load(folder, &tokenizer, &err) && chat_load(folder, NULL, &chat, &err));
    *base = (struct base_model){
        .served_name = "base",
        .source = folder,
        .folder = folder,
        .config = &model,
        .page = {.dtype = DTYPE_F32, .tokens = 4, .bytes = 4096},
        .text = {.tokenizer = tokenizer, .chat = chat},
    };
    model_text_add_chat_end(&base->text);
}

static void add_adapter(const char *name)
{
    char *folder = run_path(name);
    struct import_request request = {.name = name, .source = folder, .origin = IMPORT_PATH};
    struct import_result result;
    struct error err;
    require(import_adapter(admin.catalog, &request, &result, &err));
    import_result_free(&result);
    free(folder);
}

static void open_daemon(void)
{
    struct error err;
    log_set_level(LEVEL_ERROR);
    open_base(&served_base);
    require(store_open(scratch_folder(), &admin.store, &err) &&
            history_open(admin.store, &admin.tiers.history, &err) &&
            catalog_open(admin.store, &served_base, (struct catalog_limits){0}, admin.tiers.history,
                         &admin.catalog, &err) &&
            keys_open(admin.store, NULL, &admin.keys, &err));
    struct blends *blends = blends_new(admin.catalog);
    admin.control = control_new(
        (struct control_config){admin.catalog, admin.store, blends, .tiers = admin.tiers});
    inference.models = (struct models){&served_base, CONTEXT, .catalog = admin.catalog,
                                       .blends = blends, .control = admin.control};
    inference.grammars = grammar_cache_new();
    inference.responses = response_store_new(MIB);
    add_adapter("a");
    add_adapter("b");
}

/* Takes the reference. */
static void require_writable(json_t *reply)
{
    char *text = json_dumps(reply, JSON_ENCODE_ANY);
    require(text);
    free(text);
    json_decref(reply);
}

static void refuse(const struct error *err)
{
    explained(false, err);
    require_writable(http_error_json(err, http_status_of(err->code)));
}

/* ---- Generation */

static struct request_token scored(uint32_t id, size_t index, int top_count)
{
    static const struct token_logprob tops[MAX_TOP_LOGPROBS] = {{0xc3, -1}, {300, -2}};
    return (struct request_token){(uint32_t)index, .chosen = {id, -1},
                                  .top_count = (uint32_t)top_count, .top = tops};
}

static void stream_piece(const struct generation *generation, const struct dialect *dialect,
                         struct choice *choice, struct buffer *frames)
{
    if (!generation->request.stream)
        return;
    struct piece piece = choice_take_piece(choice);
    dialect->write_piece(generation, &piece, frames);
}

/* As the engine would. A byte is a token of the tiny tokenizer. */
static void generate(const struct generation *generation, const struct dialect *dialect,
                     struct choice *choice, struct span output, struct buffer *frames)
{
    const struct token_list *prompt = &choice->prompt->tokens;
    int prompt_tops = generation_request_prompt_tops(choice->request);
    for (size_t i = 1; prompt_tops >= 0 && i < prompt->count; i++) {
        struct request_token token = scored(prompt->ids[i], i, prompt_tops);
        choice_score_prompt(choice, &token);
    }
    if (choice->max_tokens == 0) {
        choice_finish(choice, FINISH_LENGTH);
        stream_piece(generation, dialect, choice, frames);
    }
    for (size_t i = 0; !choice->finish; i++) {
        bool ends = i >= output.length;
        uint32_t id = ends ? served_base.text.end_tokens[0] : (uint8_t)output.data[i];
        struct request_token token = scored(id, i, (int)choice->request->top_logprobs);
        token.stops = ends;
        if (choice->constraint)
            choice->constraint->accept(choice->constraint, id);
        choice_add(choice, &token);
        stream_piece(generation, dialect, choice, frames);
    }
    require(utf8_is_valid(buffer_text(&choice->text), choice->text.length));
}

static void reply(struct generation *generation, const struct dialect *dialect, struct span output)
{
    struct buffer frames = {0};
    struct piece *pieces = xcalloc(generation->choice_count, sizeof *pieces);
    for (size_t i = 0; i < generation->choice_count; i++) {
        generate(generation, dialect, &generation->choices[i], i < 2 ? output : span_of(""),
                 &frames);
        pieces[i] = choice_take_piece(&generation->choices[i]);
    }
    static const struct error failure = {.code = ERR_DEVICE, .message = "the worker died"};
    if (generation->request.stream)
        dialect->write_end(generation, output.length % 4 == 3 ? &failure : NULL, &frames);
    else
        require_writable(dialect->whole_reply(generation, pieces));
    require(!strstr(buffer_text(&frames), "data: \n"));
    free(pieces);
    buffer_free(&frames);
}

static void ask_dialect(const struct exchange *exchange, const struct dialect *dialect,
                        struct span output)
{
    struct error err = {0};
    struct generation generation = {.body = api_parse_body(exchange, &err),
                                    .caller = &exchange->caller,
                                    .hung_up = &exchange->hung_up};
    generation.state = dialect->state_bytes ? xcalloc(1, dialect->state_bytes) : NULL;
    enum stage stage = generation.body ? STAGE_READ : STAGE_FAILED;
    while (!stage_is_final(stage))
        stage = generation_prepare(&generation, stage, &inference, dialect, &err);
    if (stage == STAGE_READY)
        reply(&generation, dialect, output);
    else
        refuse(&err);
    generation_free(&generation);
    if (dialect->free_state)
        dialect->free_state(generation.state);
    free(generation.state);
}

/* ---- The other routes */

static void ask_answerer(const struct exchange *exchange, json_answerer *answerer)
{
    struct error err = {0};
    json_t *body = api_parse_body(exchange, &err);
    json_t *answered = body ? answerer(&inference, &exchange->caller, body, &err) : NULL;
    if (answered)
        require_writable(answered);
    else
        refuse(&err);
    json_decref(body);
}

static json_t *read_import(const struct call *call, struct error *err)
{
    struct import_arguments arguments;
    struct import_job *job = read_import_arguments(call, &arguments, err)
                                 ? import_job_new(admin.control, &arguments.order, err)
                                 : NULL;
    if (!job)
        return NULL;
    import_job_free(job);
    return json_null();
}

/* What an answer leaves behind is taken back, so that each input finds the same state. */
static json_t *answer_without_engine(answer *respond, const struct call *call, struct error *err)
{
    if (respond == answer_start_import)
        return read_import(call, err);
    if (respond != answer_events && respond != answer_start_upload &&
        respond != answer_upload_piece && respond != answer_discard_upload &&
        respond != answer_add_key && respond != answer_remove_key)
        return json_null();
    json_t *answered = respond(call, err);
    if (answered && respond == answer_add_key)
        keys_revoke(admin.keys, json_string_value(json_field(answered, "name")), err);
    if (answered && respond == answer_start_upload)
        upload_free(upload_take(admin.control, json_string_value(json_field(answered, "id")), err));
    return answered;
}

static void ask_admin(const struct exchange *exchange)
{
    struct error err = {0};
    struct call call = {&admin, json_object(), .body = &exchange->body};
    answer *respond = admin_read_call(exchange, &call, &err);
    json_t *answered = respond ? answer_without_engine(respond, &call, &err) : NULL;
    if (answered)
        require_writable(answered);
    else
        refuse(&err);
    json_decref(call.arguments);
}

static void route(const struct exchange *exchange, struct span output)
{
    static const struct {
        const char *path;
        const struct dialect *dialect;
        json_answerer *answerer;
    } routes[] = {
        {"/v1/completions", .dialect = &openai_completions},
        {"/v1/chat/completions", .dialect = &openai_chat},
        {"/v1/responses", .dialect = &openai_responses},
        {"/v1/messages", .dialect = &anthropic_messages},
        {"/v1/messages/count_tokens", .answerer = anthropic_count_tokens},
        {"/generate", .dialect = &lorax_generate},
        {"/generate_stream", .dialect = &lorax_generate_stream},
        {"/invocations", .dialect = &lorax_invoke},
        {"/tokenize", .answerer = answer_tokenize},
        {"/detokenize", .answerer = answer_detokenize},
    };
    if (span_starts_with(span_of(exchange->path), span_of("/admin/")))
        ask_admin(exchange);
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (strcmp(routes[i].path, exchange->path) != 0)
            continue;
        if (routes[i].dialect)
            ask_dialect(exchange, routes[i].dialect, output);
        else
            ask_answerer(exchange, routes[i].answerer);
    }
}

void fuzz(const struct input *input)
{
    if (!admin.control)
        open_daemon();
    inference.tool_format = input_part(input, "tool_format").length % TOOL_FORMATS;
    inference.thinking_format = input_part(input, "thinking_format").length % THINKING_FORMATS;
    struct span line = input_part(input, "route"), body = input_part(input, "body");
    char *text = xmemdup(line.data, line.length), *rest = text;
    struct exchange exchange = {.method = strsep(&rest, " ")};
    exchange.path = strsep(&rest, "?");
    exchange.query = rest ? rest : "";
    buffer_append(&exchange.body, body.data, body.length);
    if (exchange.path)
        route(&exchange, input_part(input, "output"));
    buffer_free(&exchange.body);
    free(text);
}
