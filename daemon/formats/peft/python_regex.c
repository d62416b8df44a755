#include "formats/peft/python_regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/memory.h"

/* Far more than an honest pattern needs for a module's path of some 50 characters. */
#define MATCH_LIMIT (1 << 20)
#define FIRST_MATCH_LIMIT 128

struct python_regex {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
};

/* Python reads x{,3} as x{0,3}, which PCRE2 does only from version 10.43. */
static void translate(const char *pattern, struct buffer *out)
{
    for (const char *at = pattern; *at; at++) {
        buffer_append_byte(out, *at);
        if (at[0] == '\\' && at[1])
            buffer_append_byte(out, *++at);
        else if (at[0] == '{' && at[1] == ',')
            buffer_append_byte(out, '0');
    }
}

struct python_regex *python_regex_compile(const char *pattern, struct error *err)
{
    struct buffer translated = {0};
    translate(pattern, &translated);
    int problem = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)buffer_text(&translated), translated.length,
                      PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_ALT_BSUX, &problem, &offset, NULL);
    buffer_free(&translated);
    if (!code) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(problem, reason, sizeof reason);
        fail(err, ERR_INVALID, "'%.200s' is not a valid regular expression: %s", pattern, reason);
        return NULL;
    }
    struct python_regex *regex = xmalloc(sizeof *regex);
    *regex = (struct python_regex){code, pcre2_match_data_create(1, NULL),
                                   pcre2_match_context_create(NULL)};
    if (!regex->match || !regex->limits) {
        fail(err, ERR_MEMORY, "no memory for a regular expression");
        python_regex_free(regex);
        return NULL;
    }
    return regex;
}

/* PCRE2 does not say how many steps a match took, so it is tried with growing limits. */
bool python_regex_match(struct python_regex *regex, const char *text, int64_t *steps_left,
                        bool *matched, struct error *err)
{
    int result = PCRE2_ERROR_MATCHLIMIT;
    for (uint32_t limit = FIRST_MATCH_LIMIT;
         result == PCRE2_ERROR_MATCHLIMIT && limit <= MATCH_LIMIT; limit *= 2) {
        if ((*steps_left -= limit) < 0)
            return fail(
                err, ERR_TOO_LARGE,
                "the regular expressions take too many steps in all: use fewer or simpler ones");
        pcre2_set_match_limit(regex->limits, limit);
        result = pcre2_match(regex->code, (PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, 0,
                             regex->match, regex->limits);
    }
    *matched = result >= 0;
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        return fail(err, ERR_TOO_LARGE,
                    "the regular expression takes too many steps on %s: simplify it", text);
    return true;
}

void python_regex_free(struct python_regex *regex)
{
    if (!regex)
        return;
    pcre2_match_context_free(regex->limits);
    pcre2_match_data_free(regex->match);
    pcre2_code_free(regex->code);
    free(regex);
}
