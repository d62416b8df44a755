#include "text/tokenizer/steps.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/tokenizer/vocabulary.h"

#define STEP_TEXT_LIMIT_BYTES 8

/* ---- Building */

/* Patterns are written for Oniguruma, whose \s differs from PCRE2's in leaving out U+180E. */
static void translate_pattern(struct buffer *out, struct span pattern)
{
#define SPACES "\\t-\\r\\x{85}\\p{Z}"
    bool in_class = false;
    for (size_t at = 0, length = 0; at < pattern.length; at += length) {
        length = pattern.data[at] == '\\' && at + 1 < pattern.length ? 2 : 1;
        struct span item = span_part(pattern, at, at + length);
        if (span_is(item, "[") || span_is(item, "]"))
            in_class = span_is(item, "[");
        if (span_is(item, "\\s"))
            buffer_append_text(out, in_class ? SPACES : "[" SPACES "]");
        else if (span_is(item, "\\S") && !in_class)
            buffer_append_text(out, "[^" SPACES "]");
        else
            buffer_append(out, item.data, item.length);
    }
}

static bool compile(struct step *step, struct error *err)
{
    struct buffer pattern = {0};
    translate_pattern(&pattern, step->pattern);
    int problem = 0;
    size_t offset = 0;
    step->regex = pcre2_compile((PCRE2_SPTR)buffer_text(&pattern), pattern.length,
                                PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C |
                                    PCRE2_AUTO_CALLOUT,
                                &problem, &offset, NULL);
    buffer_free(&pattern);
    if (!step->regex) {
        char reason[128];
        pcre2_get_error_message(problem, (PCRE2_UCHAR *)reason, sizeof reason);
        return fail(err, ERR_UNSUPPORTED, "the Split pattern does not compile (%s): %.*s", reason,
                    (int)step->pattern.length, step->pattern.data);
    }
    /* Where this fails, as when executable memory is denied, the interpreter takes over. */
    pcre2_jit_compile(step->regex, PCRE2_JIT_COMPLETE);
    return true;
}

bool steps_add(struct steps *steps, struct step step, struct error *err)
{
    if (steps->count == STEP_LIMIT)
        return fail(err, ERR_TOO_LARGE, "a normalizer or pre-tokenizer has more than %d steps",
                    STEP_LIMIT);
    if (step.text.length > STEP_TEXT_LIMIT_BYTES)
        return fail(err, ERR_UNSUPPORTED, "a normalizer inserts more than %d bytes at a time",
                    STEP_TEXT_LIMIT_BYTES);
    if (step.kind == STEP_SPLIT && !compile(&step, err))
        return false;
    step.pattern.data = xmemdup(step.pattern.data ? step.pattern.data : "", step.pattern.length);
    step.text.data = xmemdup(step.text.data ? step.text.data : "", step.text.length);
    steps->items[steps->count++] = step;
    return true;
}

bool steps_add_byte_level(struct steps *steps, bool add_prefix_space, bool use_regex,
                          struct error *err)
{
    struct step prefix = {.kind = STEP_PREPEND, .text = span_of(" "), .only_if_missing = true};
    struct step split = {
        .kind = STEP_SPLIT,
        .pattern = span_of("'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+"
                           "|\\s+(?!\\S)|\\s+"),
    };
    return (!add_prefix_space || steps_add(steps, prefix, err)) &&
           (!use_regex || steps_add(steps, split, err)) &&
           steps_add(steps, (struct step){.kind = STEP_BYTE_LEVEL}, err);
}

void steps_hash(const struct steps *steps, struct hasher *hasher)
{
    hasher_add(hasher, &steps->count, sizeof steps->count);
    for (size_t i = 0; i < steps->count; i++) {
        const struct step *step = &steps->items[i];
        uint64_t fields[] = {step->kind,          step->pattern.length,  step->text.length,
                             step->only_at_start, step->only_if_missing, step->drop_matches,
                             step->drop_gaps};
        hasher_add(hasher, fields, sizeof fields);
        hasher_add(hasher, step->pattern.data, step->pattern.length);
        hasher_add(hasher, step->text.data, step->text.length);
    }
}

void steps_free(struct steps *steps)
{
    for (size_t i = 0; i < steps->count; i++) {
        free((char *)steps->items[i].pattern.data);
        free((char *)steps->items[i].text.data);
        pcre2_code_free(steps->items[i].regex);
    }
}

/* ---- Rewriting */

static void rewrite_nfc(const struct step *step, struct piece piece, struct buffer *out)
{
    (void)step;
    unicode_append_nfc(out, piece.text);
}

static void rewrite_squeeze(const struct step *step, struct piece piece, struct buffer *out)
{
    (void)step;
    const char *text = piece.text.data;
    for (size_t at = 0; at < piece.text.length; at++) {
        if (text[at] == ' ')
            continue;
        if (out->length > 0 && text[at - 1] == ' ')
            buffer_append_byte(out, ' ');
        buffer_append_byte(out, text[at]);
    }
}

static void rewrite_prepend(const struct step *step, struct piece piece, struct buffer *out)
{
    if ((piece.at_start || !step->only_at_start) &&
        !(step->only_if_missing && span_starts_with(piece.text, step->text)))
        buffer_append(out, step->text.data, step->text.length);
    buffer_append(out, piece.text.data, piece.text.length);
}

static void rewrite_replace(const struct step *step, struct piece piece, struct buffer *out)
{
    size_t done = 0;
    for (size_t at; (at = span_find(piece.text, done, step->pattern)) != SIZE_MAX;
         done = at + step->pattern.length) {
        buffer_append(out, piece.text.data + done, at - done);
        buffer_append(out, step->text.data, step->text.length);
    }
    buffer_append(out, piece.text.data + done, piece.text.length - done);
}

static void rewrite_byte_level(const struct step *step, struct piece piece, struct buffer *out)
{
    (void)step;
    size_t done = 0;
    for (size_t at = 0; at < piece.text.length; at++) {
        int32_t character = byte_level_character((uint8_t)piece.text.data[at]);
        if (character < 0x80)
            continue;
        buffer_append(out, piece.text.data + done, at - done);
        unicode_append(out, character);
        done = at + 1;
    }
    buffer_append(out, piece.text.data + done, piece.text.length - done);
}

static void (*const rewriters[])(const struct step *, struct piece, struct buffer *) = {
    [STEP_NFC] = rewrite_nfc,
    [STEP_SQUEEZE_SPACES] = rewrite_squeeze,
    [STEP_PREPEND] = rewrite_prepend,
    [STEP_REPLACE] = rewrite_replace,
    [STEP_BYTE_LEVEL] = rewrite_byte_level,
};

/* ---- Running */

static bool run_from(struct steps_run *run, size_t index, struct piece piece, struct error *err);

static bool run_part(struct steps_run *run, size_t index, struct piece piece, size_t start,
                     size_t end, struct error *err)
{
    struct piece part = {span_part(piece.text, start, end), piece.at_start && start == 0};
    return run_from(run, index, part, err);
}

/* Called before each item of a pattern. PCRE2's own limit would not do: it starts afresh at each
 * position, and does not count the characters that a repeat runs over. */
static int count_work(pcre2_callout_block *block, void *context)
{
    struct steps_run *run = context;
    run->allowance_work -= 1 + labs((long)(block->current_position - run->position));
    run->position = block->current_position;
    return run->allowance_work < 0 ? PCRE2_ERROR_CALLOUT : 0;
}

static bool start_matching(struct steps_run *run, struct error *err)
{
    run->match = pcre2_match_data_create(1, NULL);
    run->meter = pcre2_match_context_create(NULL);
    if (!run->match || !run->meter)
        return fail(err, ERR_MEMORY, "no memory for the tokenizer's pattern");
    pcre2_set_callout(run->meter, count_work, run);
    return true;
}

static bool split(struct steps_run *run, size_t index, struct piece piece, struct error *err)
{
    const struct step *step = &run->steps->items[index];
    if (!run->match && !start_matching(run, err))
        return false;

    for (size_t done = 0, end = 0; done < piece.text.length; done = end) {
        run->position = done;
        /* The input was checked once; checking the rest of it at every match would be quadratic. */
        int result = pcre2_match(step->regex, (PCRE2_SPTR)piece.text.data, piece.text.length, done,
                                 PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, run->match, run->meter);
        if (result == PCRE2_ERROR_CALLOUT)
            return fail(err, ERR_TOO_LARGE,
                        "the tokenizer's pattern takes too many steps for each byte of this text");
        if (result < 0 && result != PCRE2_ERROR_NOMATCH)
            return fail(err, ERR_TOO_LARGE,
                        "the text has a run of characters too long for the tokenizer's pattern");
        const size_t *bounds = pcre2_get_ovector_pointer(run->match);
        size_t start = result < 0 ? piece.text.length : bounds[0];
        end = result < 0 ? piece.text.length : bounds[1];
        if (!step->drop_gaps && !run_part(run, index + 1, piece, done, start, err))
            return false;
        if (!step->drop_matches && !run_part(run, index + 1, piece, start, end, err))
            return false;
    }
    return true;
}

static bool run_from(struct steps_run *run, size_t index, struct piece piece, struct error *err)
{
    if (piece.text.length == 0)
        return true;
    if (index == run->steps->count)
        return run->take(run->context, piece, err);
    const struct step *step = &run->steps->items[index];
    if (step->kind == STEP_SPLIT)
        return split(run, index, piece, err);

    struct buffer *rewritten = &run->rewritten[index];
    buffer_truncate(rewritten, 0);
    rewriters[step->kind](step, piece, rewritten);
    if (rewritten->length > run->allowance_bytes)
        return fail(err, ERR_TOO_LARGE, "the tokenizer's normalizer makes the text too long");
    run->allowance_bytes -= rewritten->length;
    piece.text = span_of_buffer(rewritten);
    return run_from(run, index + 1, piece, err);
}

bool steps_run(struct steps_run *run, struct piece piece, struct error *err)
{
    return run_from(run, 0, piece, err);
}

void steps_run_free(struct steps_run *run)
{
    for (size_t i = 0; i < STEP_LIMIT; i++)
        buffer_free(&run->rewritten[i]);
    pcre2_match_data_free(run->match);
    pcre2_match_context_free(run->meter);
}
