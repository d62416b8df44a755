#include "api/scoring/example.h"

#include <stdlib.h>
#include <string.h>

#include "api/dialects/openai/input.h"
#include "base/memory.h"
#include "text/output/detokenizer.h"

/* Each answer costs a rendering of the conversation so far. */
#define MOST_MESSAGES 1024

/* Enough to hold a marker that opens the reasoning. */
#define PROMPT_END_TOKENS 64

#define BLANKS " \t\r\n"

void example_free(struct example *example)
{
    for (size_t i = 0; i < example->passage_count; i++) {
        token_list_free(&example->passages[i].tokens);
        free(example->passages[i].is_answer);
    }
    free(example->passages);
    token_list_free(&example->prompt);
    buffer_free(&example->expected);
    json_decref(example->tools);
}

/* ---- Answers as text */

static bool is_end_token(const struct served_model *model, uint32_t id)
{
    for (uint32_t i = 0; i < model->text.end_token_count; i++)
        if (model->text.end_tokens[i] == id)
            return true;
    return false;
}

static void append_parts(const struct reply *reply, struct buffer *out)
{
    struct buffer text = {0};
    for (const struct part *part = reply->parts; part != reply->parts + reply->count; part++)
        if (part->kind == PART_TEXT)
            buffer_append(&text, buffer_text(&part->text), part->text.length);
        else if (part->kind == PART_CALL)
            buffer_printf(&text, "%s(%s)\n", part->name, buffer_text(&part->text));
    size_t start = strspn(buffer_text(&text), BLANKS), end = text.length;
    while (end > start && text.data[end - 1] && strchr(BLANKS, text.data[end - 1]))
        end--;
    buffer_append(out, buffer_text(&text) + start, end - start);
    buffer_free(&text);
}

/* Reads the tokens as a reply to those `before`, up to an end token. */
static void read_answer(const struct reply_syntax *syntax, const struct served_model *model,
                        struct token_list before, struct token_list answer, struct buffer *out)
{
    const struct tokenizer *tokenizer = model->text.tokenizer;
    struct buffer text = {0};
    size_t context = MIN(before.count, PROMPT_END_TOKENS);
    if (context)
        detokenize(tokenizer, before.ids + before.count - context, context,
                   (struct detokenizer_options){0}, &text);
    struct reply_parser parser =
        reply_parser_start(syntax, reply_syntax_start(syntax, span_of_buffer(&text), span_of("")));
    buffer_free(&text);

    struct detokenizer detokenizer = detokenizer_start(tokenizer, (struct detokenizer_options){0});
    for (size_t i = 0; i < answer.count && !is_end_token(model, answer.ids[i]); i++) {
        struct span bytes;
        bytes.data = tokenizer_bytes(tokenizer, answer.ids[i], &bytes.length);
        detokenizer.skip_special_tokens = !reply_syntax_reads(syntax, bytes);
        detokenizer_add(&detokenizer, answer.ids[i], &text);
    }
    detokenizer_flush(&detokenizer, &text);

    struct reply reply = {0};
    reply_parser_feed(&parser, span_of_buffer(&text), &reply);
    reply_parser_end(&parser, &reply);
    append_parts(&reply, out);
    reply_free(&reply);
    reply_parser_free(&parser);
    buffer_free(&text);
}

void example_read_output(const struct example *example, const struct served_model *model,
                         const uint32_t *tokens, size_t count, struct buffer *out)
{
    read_answer(&example->syntax, model, example->prompt,
                (struct token_list){(uint32_t *)tokens, .count = count}, out);
}

/* ---- Answers as tokens */

struct encoder {
    const struct inference *inference;
    const struct served_model *model;
    struct example *example;
};

static size_t common_length(const struct token_list *a, const struct token_list *b)
{
    size_t length = 0;
    while (length < MIN(a->count, b->count) && a->ids[length] == b->ids[length])
        length++;
    return length;
}

/* The latest passage if that starts with these tokens, or else a new one with a copy of them. */
static struct passage *passage_with(struct example *example, const struct token_list *tokens)
{
    size_t count = example->passage_count;
    if (count && common_length(&example->passages[count - 1].tokens, tokens) == tokens->count)
        return &example->passages[count - 1];
    example->passages = array_reserve(example->passages, &example->passage_capacity,
                                      ++example->passage_count, sizeof *example->passages);
    example->passages[count] = (struct passage){
        {xmemdup(tokens->ids, tokens->count * sizeof *tokens->ids), tokens->count, tokens->count},
        xcalloc(tokens->count, sizeof(bool))};
    return &example->passages[count];
}

/* A conversation's answers are added from the last to the first. */
static bool add_answer(const struct encoder *encoder, const struct token_list *prompt,
                       const struct token_list *whole, struct error *err)
{
    struct example *example = encoder->example;
    uint32_t context = encoder->inference->models.context;
    size_t start = MAX(common_length(prompt, whole), 1);
    if (whole->count > context)
        return fail(err, ERR_INVALID,
                    "it has %zu tokens, and the model's context is %u; shorten it, or raise "
                    "--max-model-len",
                    whole->count, context);
    if (start >= whole->count)
        return fail(err, ERR_INVALID, "it has no token to predict");
    struct passage *passage = passage_with(example, whole);
    for (size_t i = start; i < whole->count; i++) {
        example->answer_tokens += !passage->is_answer[i];
        passage->is_answer[i] = true;
    }
    if (!example->last_answer_tokens)
        example->last_answer_tokens = whole->count - start;
    return true;
}

/* With what the tokenizer puts before a text if it `starts` one, but never what it puts after. */
static bool encode_text(const struct encoder *encoder, json_t *text, bool starts,
                        struct token_list *out, struct error *err)
{
    struct prompt_input input = {"the text", json_pack("[O]", text), .add_special_tokens = starts};
    struct prompt prompt;
    size_t before = 0, after = 0;
    bool ok = prompt_encode(&input, 0, encoder->model, &prompt, err);
    if (ok && starts)
        tokenizer_count_added(encoder->model->text.tokenizer, &before, &after);
    *out = prompt.tokens;
    out->count -= MIN(after, out->count);
    prompt_input_free(&input);
    return ok;
}

static bool encode_completion(const struct encoder *encoder, json_t *prompt, json_t *completion,
                              struct error *err)
{
    if (!json_is_string(prompt) || !json_is_string(completion))
        return fail(err, ERR_INVALID, "prompt and completion must be strings");
    struct example *example = encoder->example;
    struct buffer joined = {0};
    buffer_append(&joined, json_string_value(prompt), json_string_length(prompt));
    buffer_append(&joined, json_string_value(completion), json_string_length(completion));
    json_t *text = json_bytes(buffer_text(&joined), joined.length);
    struct token_list whole = {0}, alone = {0};
    bool ok = encode_text(encoder, prompt, true, &example->prompt, err) &&
              encode_text(encoder, text, true, &whole, err) &&
              encode_text(encoder, completion, false, &alone, err) &&
              add_answer(encoder, &example->prompt, &whole, err);
    if (ok)
        read_answer(&example->syntax, encoder->model, example->prompt, alone, &example->expected);
    token_list_free(&whole);
    token_list_free(&alone);
    json_decref(text);
    buffer_free(&joined);
    return ok;
}

static bool encode_plain_text(const struct encoder *encoder, json_t *text, struct error *err)
{
    if (!json_is_string(text))
        return fail(err, ERR_INVALID, "a row needs messages, prompt and completion, or text");
    struct token_list whole = {0};
    bool ok = encode_text(encoder, text, true, &whole, err) &&
              add_answer(encoder, &(struct token_list){0}, &whole, err);
    token_list_free(&whole);
    return ok;
}

/* ---- Conversations */

/* A template takes any role, so an answer under another name would be passed over in silence. A
 * weight of 0 is how OpenAI's training files leave one out. */
static bool read_role(const json_t *message, bool *is_answer, struct error *err)
{
    static const char *const roles[] = {"assistant", "user",     "system", "developer",
                                        "tool",      "function", "ipython"};
    const char *role = json_string_value(json_field(message, "role"));
    size_t index = 0;
    int64_t weight = 1;
    while (index < COUNT_OF(roles) && strcmp(role, roles[index]) != 0)
        index++;
    if (index == COUNT_OF(roles))
        return fail(err, ERR_INVALID, "the role '%.40s' is not system, user, assistant or tool",
                    role);
    if (!json_read_integer(message, "weight", 0, 1, &weight, err))
        return false;
    *is_answer = index == 0 && weight;
    return true;
}

static bool encode_first_messages(const struct encoder *encoder, struct prompt_input input,
                                  size_t count, bool as_prompt, struct token_list *out,
                                  struct error *err)
{
    json_t *first = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append(first, json_array_get(input.messages, i));
    input.messages = first;
    input.add_generation_prompt = as_prompt;
    input.continue_final_message = false;
    struct prompt prompt;
    bool ok = prompt_encode(&input, 0, encoder->model, &prompt, err);
    *out = prompt.tokens;
    json_decref(first);
    return ok;
}

/* No model is asked for what a template puts after the end token, and many were never trained on
 * it. Its loss can outweigh that of the whole answer. */
static void cut_after_end(const struct served_model *model, const struct token_list *prompt,
                          struct token_list *whole)
{
    for (size_t count = whole->count, start = common_length(prompt, whole); count > start; count--)
        if (is_end_token(model, whole->ids[count - 1])) {
            whole->count = count;
            return;
        }
}

static bool encode_turn(const struct encoder *encoder, const struct prompt_input *input,
                        size_t index, struct error *err)
{
    struct example *example = encoder->example;
    bool is_last = example->passage_count == 0;
    struct token_list prompt = {0}, whole = {0};
    bool ok = encode_first_messages(encoder, *input, index, true, &prompt, err) &&
              encode_first_messages(encoder, *input, index + 1, false, &whole, err);
    cut_after_end(encoder->model, &prompt, &whole);
    ok = ok && add_answer(encoder, &prompt, &whole, err);
    if (ok && is_last) {
        size_t start = whole.count - example->last_answer_tokens;
        read_answer(&example->syntax, encoder->model,
                    (struct token_list){whole.ids, .count = start},
                    (struct token_list){whole.ids + start, .count = whole.count - start},
                    &example->expected);
        example->prompt = prompt;
    } else {
        token_list_free(&prompt);
    }
    token_list_free(&whole);
    return ok;
}

static bool encode_conversation(const struct encoder *encoder, const json_t *row, struct error *err)
{
    const struct inference *inference = encoder->inference;
    struct example *example = encoder->example;
    if (json_array_size(json_field(row, "messages")) > MOST_MESSAGES)
        return fail(err, ERR_INVALID, "it has more than %d messages", MOST_MESSAGES);
    struct prompt_input input = {0};
    bool ok = openai_read_messages(row, &input, err);
    prompt_input_add_defaults(&input, inference->template_variables);
    example->tools = json_incref(input.tools);
    example->syntax = reply_syntax_choose(encoder->model->text.chat, inference->thinking_format,
                                          inference->tool_format, example->tools);
    for (size_t count = json_array_size(input.messages); ok && count > 0; count--) {
        bool is_answer;
        ok = read_role(json_array_get(input.messages, count - 1), &is_answer, err) &&
             (!is_answer || count == 1 || encode_turn(encoder, &input, count - 1, err));
    }
    prompt_input_free(&input);
    return ok && (example->passage_count ||
                  fail(err, ERR_INVALID, "its messages have no answer by the assistant"));
}

bool example_encode(const struct inference *inference, const struct served_model *model,
                    const json_t *row, struct example *out, struct error *err)
{
    struct encoder encoder = {inference, model, out};
    if (!served_model_check_tokenizer(model, "rows", err))
        return false;
    if (json_field(row, "messages"))
        return encode_conversation(&encoder, row, err);
    if (json_field(row, "completion"))
        return encode_completion(&encoder, json_field(row, "prompt"), json_field(row, "completion"),
                                 err);
    return encode_plain_text(&encoder, json_field(row, "text"), err);
}
