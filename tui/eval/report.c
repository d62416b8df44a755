#include "tui/eval/report.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/utf8.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"

/* Two answers fit side by side in 80 columns. */
#define ANSWER_CELLS 34
#define ANSWER_LINES 4

/* ---- Figures */

static const struct {
    const char *key, *words, *heading;
} shares[] = {
    {"accuracy", "accuracy", "ACCURACY"},
    {"exact_match", "exact match", "EXACT MATCH"},
    {"valid_json", "valid JSON", "VALID JSON"},
    {"cut_off", "cut off", "CUT OFF"},
};

char *evaluation_figures(const json_t *summary)
{
    struct buffer text = {0};
    if (json_field(summary, "loss"))
        buffer_printf(&text, "loss %.4f", number_at(summary, "loss"));
    for (size_t i = 0; i < COUNT_OF(shares); i++)
        if (json_field(summary, shares[i].key))
            buffer_printf(&text, "%s%s %.1f%%", text.length ? ", " : "", shares[i].words,
                          100 * number_at(summary, shares[i].key));
    return buffer_take(&text);
}

void print_kept_evaluations(const json_t *adapter)
{
    struct grid grid = grid_start(">VER|EVALUATED ON|?DATA|>ROWS|?WHEN|RESULT");
    size_t i, j;
    const json_t *version, *summary;
    json_array_foreach (json_field(adapter, "versions"), i, version)
        json_array_foreach (json_field(version, "evaluations"), j, summary) {
            char *figures = evaluation_figures(summary);
            grid_count(&grid, version, "version");
            grid_text(&grid, summary, "file");
            grid_add(&grid, "%.12s", text_at(summary, "data"));
            grid_count(&grid, summary, "rows");
            grid_age(&grid, summary, "time_ms");
            grid_add(&grid, "%s", figures);
            free(figures);
        }
    if (grid.count == grid.columns) {
        buffer_free(&grid.cells);
        return;
    }
    putchar('\n');
    grid_finish(&grid);
}

static void print_versions(const json_t *versions)
{
    const json_t *first = json_array_get(versions, 0), *version;
    struct buffer headings = {0};
    buffer_append_text(&headings,
                       json_field(first, "accuracy") ? "VERSION|>LOSS" : "VERSION|>LOSS|>TOKENS");
    for (size_t share = 0; share < COUNT_OF(shares); share++)
        if (json_field(first, shares[share].key))
            buffer_printf(&headings, "|>%s", shares[share].heading);
    struct grid grid = grid_start(buffer_text(&headings));
    size_t i;
    json_array_foreach (versions, i, version) {
        grid_text(&grid, version, "name");
        grid_add(&grid, "%.4f", number_at(version, "loss"));
        if (!json_field(first, "accuracy"))
            grid_count(&grid, version, "tokens");
        for (size_t share = 0; share < COUNT_OF(shares); share++)
            if (json_field(first, shares[share].key))
                grid_add(&grid, "%.1f%%", 100 * number_at(version, shares[share].key));
    }
    grid_finish(&grid);
    buffer_free(&headings);
}

/* ---- The worst rows */

/* With control characters as the escapes that they are printed as. */
static size_t shown_cells(const char *text)
{
    struct buffer shown = {0};
    utf8_append_escaped(&shown, text, strlen(text));
    size_t cells = text_cells(buffer_text(&shown));
    buffer_free(&shown);
    return cells;
}

/* Takes a line of about that many cells off the text, at a space if it has one. */
static char *take_line(const char **text, size_t cells, bool is_last)
{
    struct buffer line = {0};
    size_t at_space = 0;
    const char *rest = *text;
    while (*rest && (*rest != '\n' || is_last) && shown_cells(buffer_text(&line)) < cells) {
        size_t length;
        utf8_scan(rest, strnlen(rest, 4), &length);
        buffer_append(&line, *rest == '\n' || *rest == '\t' ? " " : rest, length);
        rest += length;
        at_space = rest[-1] == ' ' ? line.length : at_space;
    }
    if (*rest && is_last) {
        buffer_append_text(&line, "...");
    } else if (*rest && *rest != '\n' && at_space) {
        rest -= line.length - at_space;
        buffer_truncate(&line, at_space - 1);
    }
    *text = rest + (*rest == '\n');
    return buffer_take(&line);
}

static void print_text(const char *label, const json_t *row, const char *key)
{
    const char *text = text_at(row, key);
    for (int i = 1; *text && i <= ANSWER_LINES; i++) {
        char *line = take_line(&text, 2 * ANSWER_CELLS - 3, i == ANSWER_LINES);
        print_line("  %-8s  %s", i == 1 ? label : "", line);
        free(line);
    }
}

static void print_pair(const char *label, const char *left, const char *right)
{
    int padding = ANSWER_CELLS + 1 - (int)shown_cells(left);
    print_line("  %-8s  %s%*s%s", label, left, *right ? (padding > 2 ? padding : 2) : 0, "", right);
}

static void print_worse_row(const json_t *comparison, const json_t *row)
{
    const json_t *before = json_field(row, "before"), *after = json_field(row, "after");
    print_line("Line %lld", integer_at(row, "line"));
    print_text("Input", row, "prompt");
    print_text("Expected", row, "expected");
    char *left = xasprintf("%s: %.4f", text_at(comparison, "reference"), number_at(before, "loss"));
    char *right = xasprintf("%s: %.4f", text_at(comparison, "name"), number_at(after, "loss"));
    print_pair("Loss", left, right);
    const char *old = text_at(before, "output"), *new = text_at(after, "output");
    for (int i = 1; (*old || *new) && i <= ANSWER_LINES; i++) {
        size_t cells = ANSWER_CELLS - (i == ANSWER_LINES ? 4 : 1);
        free(left);
        free(right);
        left = take_line(&old, cells, i == ANSWER_LINES);
        right = take_line(&new, cells, i == ANSWER_LINES);
        print_pair(i == 1 ? "Output" : "", left, right);
    }
    free(left);
    free(right);
}

/* ---- Comparisons */

static const char *verdict_words(const json_t *comparison)
{
    static const char *const verdicts[][2] = {
        {"better", "is better than"},
        {"within_margin", "is within the margin of"},
        {"worse", "is worse than"},
        {"too_few_rows", "has too few different rows to be judged against"},
    };
    for (size_t i = 0; i < COUNT_OF(verdicts); i++)
        if (text_is(comparison, "verdict", verdicts[i][0]))
            return verdicts[i][1];
    return "is not clearly better or worse than";
}

static void print_comparison_of(const json_t *comparison)
{
    struct buffer interval = {0};
    if (json_field(comparison, "low"))
        buffer_printf(&interval, " (95%% confidence interval %+.4f to %+.4f)",
                      number_at(comparison, "low"), number_at(comparison, "high"));
    print_line("%s %s %s: %s %+.4f%s", text_at(comparison, "name"), verdict_words(comparison),
               text_at(comparison, "reference"), text_at(comparison, "metric"),
               number_at(comparison, "difference"), buffer_text(&interval));
    buffer_free(&interval);
}

void print_evaluation(const json_t *report)
{
    const json_t *versions = json_field(report, "versions");
    const json_t *comparisons = json_field(report, "comparisons"), *comparison, *row;
    long long rows = integer_at(report, "rows");
    print_line("%s: %lld row%s, digest %.12s", text_at(report, "file"), rows, plural(rows),
               text_at(report, "data"));
    putchar('\n');
    print_versions(versions);
    size_t i, j;
    json_array_foreach (comparisons, i, comparison)
        json_array_foreach (json_field(comparison, "worst"), j, row) {
            if (j == 0) {
                putchar('\n');
                print_line("The rows that got worst with %s:", text_at(comparison, "name"));
            }
            putchar('\n');
            print_worse_row(comparison, row);
        }
    json_array_foreach (comparisons, i, comparison) {
        if (i == 0)
            putchar('\n');
        print_comparison_of(comparison);
        if (integer_at(json_array_get(versions, i + 1), "tokens") !=
            integer_at(json_array_get(versions, 0), "tokens"))
            print_line("Their tokenizers or templates differ, so that is for each token of %s",
                       text_at(comparison, "reference"));
    }
}
