/* grammar.c - reaches grammars and the parser of replies. Run as `grammar TOKENIZER_FOLDER`, it
 * answers each line of JSON on its input with one line:
 *
 *   {kind, source, outputs: [[token]]}   {accepted: [bool], costs...}, or {error}
 *   {kind, source, walk: N, ends_texts}  {texts, costs...} of N random tokens that the masks allow
 *   {tools, prompt, pieces: [text]}      the parts, each [kind, text] or [kind, name, arguments]
 *
 * With `tools` comes a `format` and a `thinking`, or a `template`, and perhaps `forced` or the
 * schema of an `answer`. They also stand in for a kind and a source, as the grammar of forced or
 * strict calls.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "kernels/random.h"
#include "text/grammar/grammar.h"
#include "text/output/reply_parser.h"
#include "text/tokenizer/config.h"

#define PATIENCE_US 60000000

struct trial {
    const struct tokenizer *tokenizer;
    struct grammar *grammar;
    struct grammar_cursor cursor;
    uint32_t *mask;
    uint32_t words;
    json_int_t masks;
    double own_us; /* this thread's processor time in masks, as the engine's would be */
};

static double processor_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static double other_threads_us(void)
{
    return processor_us(CLOCK_PROCESS_CPUTIME_ID) - processor_us(CLOCK_THREAD_CPUTIME_ID);
}

/* Moves past the token, or to the start for UINT32_MAX, and gets the mask there. */
static void move(struct trial *trial, uint32_t token)
{
    double started_us = processor_us(CLOCK_THREAD_CPUTIME_ID);
    size_t length;
    const char *bytes = tokenizer_bytes(trial->tokenizer, token, &length);
    if (token == UINT32_MAX) {
        grammar_stop(&trial->cursor);
        trial->cursor = grammar_start(trial->grammar);
    }
    grammar_advance(&trial->cursor, bytes, length);
    memset(trial->mask, 0xff, trial->words * sizeof *trial->mask);
    if (!grammar_narrow(&trial->cursor, PATIENCE_US, trial->mask, trial->words))
        abort();
    trial->own_us += processor_us(CLOCK_THREAD_CPUTIME_ID) - started_us;
    trial->masks++;
}

static bool allows(const struct trial *trial, uint32_t token)
{
    return trial->mask[token / 32] >> token % 32 & 1;
}

static bool accepts(struct trial *trial, const json_t *tokens)
{
    move(trial, UINT32_MAX);
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        uint32_t token = (uint32_t)json_integer_value(json_array_get(tokens, i));
        if (!allows(trial, token))
            return false;
        move(trial, token);
        if (!trial->cursor.state)
            abort(); /* The mask allowed a token that the grammar does not. */
    }
    return grammar_is_complete(&trial->cursor);
}

/* Returns the texts that it finished. With `ends_texts` it favours the quote, as a byte-level
 * vocabulary numbers it, so that strings end soon. */
static json_t *walk(struct trial *trial, json_int_t steps, bool ends_texts)
{
    uint32_t count = trial->words * 32, token = UINT32_MAX;
    json_t *texts = json_array();
    struct buffer text = {0};
    for (json_int_t step = 0; step < steps; step++) {
        move(trial, token);
        uint32_t start = random_bits(1, step) % count, tried = 0;
        if (ends_texts && random_bits(2, step) % 4 == 0)
            start = '"';
        while (tried < count && !allows(trial, (start + tried) % count))
            tried++;
        token = tried < count ? (start + tried) % count : UINT32_MAX;
        size_t length;
        const char *bytes = tokenizer_bytes(trial->tokenizer, token, &length);
        buffer_append(&text, bytes, length);
        if (token != UINT32_MAX)
            continue;
        if (!grammar_is_complete(&trial->cursor) && !grammar_gave_up(&trial->cursor))
            abort(); /* The masks led to a dead end. */
        json_array_append_new(texts, json_bytes(buffer_text(&text), text.length));
        buffer_truncate(&text, 0);
    }
    buffer_free(&text);
    return texts;
}

/* The syntax that a question's template teaches, or that its format names. */
static struct reply_syntax syntax_of(const json_t *question)
{
    struct span template = span_of_json(json_field(question, "template"));
    struct chat *chat = NULL;
    struct error err;
    if (template.length && !chat_from_template(template.data, template.length, NULL, &chat, &err))
        abort();
    struct reply_syntax syntax = reply_syntax_choose(
        chat, json_integer_value(json_field(question, "thinking")),
        json_integer_value(json_field(question, "format")), json_field(question, "tools"));
    syntax.bound = syntax.tools.forced = json_is_true(json_field(question, "forced"));
    syntax.tools.leading = json_field(question, "answer") != NULL;
    syntax.bound |= syntax.tools.leading;
    chat_free(chat);
    return syntax;
}

/* The caller owns its value. */
static struct grammar_source source_of(const json_t *question)
{
    struct tool_settings calls = syntax_of(question).tools;
    if (!calls.format)
        return (struct grammar_source){.kind = json_integer_value(json_field(question, "kind")),
                                       .value = json_incref(json_object_get(question, "source"))};
    if (calls.leading)
        return tool_format_answer_grammar(calls.format, calls.tools, json_field(question, "answer"),
                                          true);
    return calls.forced ? tool_format_grammar(calls.format, calls.tools, NULL, false)
                        : tool_format_strict_grammar(calls.format, calls.tools);
}

static json_t *try_grammar(struct grammar_cache *cache, const struct tokenizer *tokenizer,
                           const json_t *question)
{
    struct grammar_source source = source_of(question);
    struct error err;
    double started_us = processor_us(CLOCK_THREAD_CPUTIME_ID);
    struct trial trial = {.tokenizer = tokenizer, .words = (tokenizer_count(tokenizer) + 31) / 32};
    trial.grammar = grammar_get(cache, source, tokenizer, true, &err);
    json_decref(source.value);
    if (!trial.grammar)
        return json_pack("{s:o}", "error", json_text(err.message));
    double compile_us = processor_us(CLOCK_THREAD_CPUTIME_ID) - started_us;

    started_us = other_threads_us();
    trial.mask = xcalloc(trial.words, sizeof *trial.mask);
    json_t *accepted = json_array(), *outputs = json_field(question, "outputs");
    for (size_t i = 0; i < json_array_size(outputs); i++)
        json_array_append_new(accepted, json_boolean(accepts(&trial, json_array_get(outputs, i))));
    json_t *texts = walk(&trial, json_integer_value(json_field(question, "walk")),
                         json_is_true(json_field(question, "ends_texts")));
    free(trial.mask);
    grammar_stop(&trial.cursor);
    grammar_release(trial.grammar);
    return json_pack("{s:o, s:o, s:f, s:I, s:f, s:f}", "accepted", accepted, "texts", texts,
                     "compile_us", compile_us, "masks", trial.masks, "own_us", trial.own_us,
                     "threads_us", other_threads_us() - started_us);
}

static json_t *part_json(const struct part *part)
{
    json_t *text = json_bytes(buffer_text(&part->text), part->text.length);
    if (part->kind == PART_CALL)
        return json_pack("[sso]", part->cut ? "cut" : "call", part->name, text);
    return json_pack("[so]", part->kind == PART_TEXT ? "text" : "reasoning", text);
}

static json_t *parse_reply(const json_t *question)
{
    struct reply_syntax syntax = syntax_of(question);
    struct reply_parser parser = reply_parser_start(
        &syntax,
        reply_syntax_start(&syntax, span_of_json(json_field(question, "prompt")), span_of("")));
    struct reply reply = {0};
    const json_t *pieces = json_field(question, "pieces");
    for (size_t i = 0; i < json_array_size(pieces); i++)
        reply_parser_feed(&parser, span_of_json(json_array_get(pieces, i)), &reply);
    reply_parser_end(&parser, &reply);
    json_t *parts = json_array();
    for (size_t i = 0; i < reply.count; i++)
        json_array_append_new(parts, part_json(&reply.parts[i]));
    reply_parser_free(&parser);
    reply_free(&reply);
    return parts;
}

int main(int argc, char **argv)
{
    struct error err = {.message = "usage: grammar TOKENIZER_FOLDER"};
    struct tokenizer *tokenizer;
    if (argc != 2 || !tokenizer_load(argv[1], &tokenizer, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    struct grammar_cache *cache = grammar_cache_new();
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_t *question = json_parse_exact(line, length, "the question", &err);
        json_t *answer = json_field(question, "pieces") ? parse_reply(question)
                                                        : try_grammar(cache, tokenizer, question);
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        json_decref(answer);
        json_decref(question);
    }
    free(line);
    grammar_cache_free(cache);
    tokenizer_free(tokenizer);
    return 0;
}
