#include "text/tokenizer/steps.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "text/tokenizer/character_map.h"
#include "text/tokenizer/oniguruma.h"
#include "text/tokenizer/vocabulary.h"

#define STEP_TEXT_LIMIT_BYTES 8
#define PATTERN_LIMIT_BYTES 65536

/* For each byte of a token that is rewritten on its own. */
#define TOKEN_GROWTH_LIMIT 32
#define TOKEN_WORK_LIMIT 512

/* ---- Building */

static bool compile(struct step *step, struct error *err)
{
    if (step->pattern.length > PATTERN_LIMIT_BYTES)
        return fail(err, ERR_TOO_LARGE, "a pattern is longer than %d bytes", PATTERN_LIMIT_BYTES);
    struct buffer pattern = {0};
    oniguruma_translate(&pattern, step->pattern);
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
        return fail(err, ERR_UNSUPPORTED, "a pattern does not compile (%s): %.*s", reason,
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
    bool has_regex = step.kind == STEP_SPLIT || step.kind == STEP_REPLACE_MATCHES ||
                     step.kind == STEP_SURROUND_MATCHES;
    if (has_regex && !compile(&step, err))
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
        uint64_t fields[] = {step->kind | step->joins << 8,
                             step->pattern.length,
                             step->text.length,
                             step->only_at_start,
                             step->only_if_missing,
                             step->drop_matches,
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

static void rewrite_form(const struct step *step, struct piece piece, struct buffer *out)
{
    struct normal_form form = {
        .composed = step->kind == STEP_NFC || step->kind == STEP_NFKC,
        .compatible = step->kind == STEP_NFKC || step->kind == STEP_NFKD,
    };
    unicode_append_normalized(out, piece.text, form);
}

/* Each character on its own, so a final sigma is not special. Only the dotted I becomes two. */
static void rewrite_lowercase(const struct step *step, struct piece piece, struct buffer *out)
{
    (void)step;
    for (size_t at = 0; at < piece.text.length;) {
        int32_t character = unicode_next(piece.text, &at);
        unicode_append(out, utf8proc_tolower(character));
        if (character == 0x130)
            unicode_append(out, 0x307);
    }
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
    [STEP_NFC] = rewrite_form,
    [STEP_NFD] = rewrite_form,
    [STEP_NFKC] = rewrite_form,
    [STEP_NFKD] = rewrite_form,
    [STEP_LOWERCASE] = rewrite_lowercase,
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

struct match {
    bool found;
    size_t start; /* without a match, both are the end of the text */
    size_t end;
};

/* Moves on to the next match; a zeroed one is before the first. As in Oniguruma a match may be
 * empty, but not where the last one ended. */
static bool next_match(struct steps_run *run, const struct step *step, struct span text,
                       struct match *match, struct error *err)
{
    if (!run->match && !start_matching(run, err))
        return false;
    const size_t *bounds = pcre2_get_ovector_pointer(run->match);
    int result = 0;
    for (size_t from = match->end;; unicode_next(text, &from)) {
        run->position = from;
        /* The input was checked once; checking the rest of it at every match would be quadratic. */
        result = pcre2_match(step->regex, (PCRE2_SPTR)text.data, text.length, from,
                             PCRE2_NO_UTF_CHECK, run->match, run->meter);
        if (result < 0 || !match->found || bounds[1] > match->end || from == text.length)
            break;
    }
    if (result == PCRE2_ERROR_CALLOUT)
        return fail(err, ERR_TOO_LARGE,
                    "the tokenizer's pattern takes too many steps for each byte of this text");
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        return fail(err, ERR_TOO_LARGE,
                    "the text has a run of characters too long for the tokenizer's pattern");
    *match = result < 0 ? (struct match){false, text.length, text.length}
                        : (struct match){true, bounds[0], bounds[1]};
    return true;
}

/* The library traces a replacement to the last character that it replaces, and only a piece that
 * traces to the input's first character is at the start. */
static bool keeps_start(const struct step *step, struct span replaced)
{
    return replaced.length == 0 || (step->text.length > 0 && unicode_count(replaced) == 1);
}

static bool rewrite_matches(struct steps_run *run, const struct step *step, struct piece *piece,
                            struct buffer *out, struct error *err)
{
    struct span text = piece->text;
    for (struct match match = {0}; match.end < text.length;) {
        size_t done = match.end;
        if (!next_match(run, step, text, &match, err))
            return false;
        buffer_append(out, text.data + done, match.start - done);
        if (!match.found)
            break;
        buffer_append(out, step->text.data, step->text.length);
        if (step->kind == STEP_SURROUND_MATCHES) {
            buffer_append(out, text.data + match.start, match.end - match.start);
            buffer_append(out, step->text.data, step->text.length);
        }
        if (match.start == 0)
            piece->at_start &= keeps_start(step, span_part(text, 0, match.end));
    }
    return true;
}

/* The matches and gaps of a piece come one after another, and the last is held back, since the next
 * may join it. */
struct splitter {
    struct steps_run *run;
    size_t index;
    struct piece piece;
    size_t start;
    size_t end;
    bool is_match;
};

static bool pass_held(const struct splitter *held, struct error *err)
{
    const struct step *step = &held->run->steps->items[held->index];
    return (held->is_match ? step->drop_matches : step->drop_gaps) ||
           run_part(held->run, held->index + 1, held->piece, held->start, held->end, err);
}

static bool take_part(struct splitter *held, size_t end, bool is_match, struct error *err)
{
    static const enum step_joins joins_of_pair[2][2] = {
        {JOIN_NOTHING, JOIN_GAP_AND_MATCH},
        {JOIN_MATCH_AND_GAP, JOIN_MATCHES},
    };
    enum step_joins joins = held->run->steps->items[held->index].joins;
    if (joins == JOIN_NOTHING || joins != joins_of_pair[held->is_match][is_match]) {
        if (!pass_held(held, err))
            return false;
        held->start = held->end;
    }
    held->end = end;
    held->is_match = is_match;
    return true;
}

static bool split(struct steps_run *run, size_t index, struct piece piece, struct error *err)
{
    struct splitter held = {.run = run, .index = index, .piece = piece};
    for (struct match match = {0}; match.end < piece.text.length;)
        if (!next_match(run, &run->steps->items[index], piece.text, &match, err) ||
            (match.start > held.end && !take_part(&held, match.start, false, err)) ||
            (match.found && !take_part(&held, match.end, true, err)))
            return false;
    return pass_held(&held, err);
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
    if (step->kind == STEP_CHARACTER_MAP)
        character_map_apply(step->pattern, piece.text, run->allowance_bytes, rewritten);
    else if (!step->regex)
        rewriters[step->kind](step, piece, rewritten);
    else if (!rewrite_matches(run, step, &piece, rewritten, err))
        return false;
    if (step->kind == STEP_REPLACE && span_starts_with(piece.text, step->pattern))
        piece.at_start &= keeps_start(step, step->pattern);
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

static bool append_piece(void *out, struct piece piece, struct error *err)
{
    (void)err;
    buffer_append(out, piece.text.data, piece.text.length);
    return true;
}

bool steps_rewrite_token(const struct steps *steps, struct span spelling, struct buffer *out,
                         struct error *err)
{
    struct steps_run run = {
        .steps = steps,
        .take = append_piece,
        .context = out,
        .allowance_bytes = TOKEN_GROWTH_LIMIT * (spelling.length + STEP_TEXT_LIMIT_BYTES),
        .allowance_work = (int64_t)(TOKEN_WORK_LIMIT * (spelling.length + 1)),
    };
    bool ok = steps_run(&run, (struct piece){spelling, true}, err);
    steps_run_free(&run);
    return ok;
}
