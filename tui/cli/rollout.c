#include "tui/cli/rollout.h"

#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/text/duration.h"
#include "tui/client/reply.h"

#define LONGEST_MS 1e12

struct role_text role_text(const json_t *adapter, long long number)
{
    const json_t *canary = json_field(adapter, "canary");
    double percent = 100 * number_at(canary, "share");
    struct role_text role = {"-"};
    if (number == integer_at(canary, "version"))
        snprintf(role.text, sizeof role.text, "canary %g%%", percent);
    else if (number == integer_at(adapter, "version") && canary)
        snprintf(role.text, sizeof role.text, "live %g%%", 100 - percent);
    else if (number == integer_at(adapter, "version"))
        role = (struct role_text){"live"};
    else if (number == integer_at(adapter, "previous"))
        role = (struct role_text){"previous"};
    return role;
}

static struct duration_text milliseconds(double ms)
{
    return duration_text((int64_t)(1000 * fmin(fmax(ms, 0), LONGEST_MS)));
}

enum spelling {
    AS_ROLE,
    AS_COUNT,
    AS_ERRORS,
    AS_DURATION,
    AS_MEAN,
    AS_PERCENT,
};

static void spell(const json_t *adapter, const json_t *side, const char *key,
                  enum spelling spelling, char *out, size_t size_bytes)
{
    double value = number_at(side, key);
    if (!json_field(side, key))
        snprintf(out, size_bytes, "-");
    else if (spelling == AS_ROLE)
        snprintf(out, size_bytes, "@%.0f %s", value,
                 role_text(adapter, integer_at(side, key)).text);
    else if (spelling == AS_COUNT)
        snprintf(out, size_bytes, "%.0f", value);
    else if (spelling == AS_ERRORS)
        snprintf(out, size_bytes, "%lld (%.1f%%)", integer_at(side, "errors"), 100 * value);
    else if (spelling == AS_DURATION)
        snprintf(out, size_bytes, "%s", milliseconds(value).text);
    else if (spelling == AS_MEAN)
        snprintf(out, size_bytes, "%.1f", value);
    else
        snprintf(out, size_bytes, "%.1f%%", 100 * value);
}

bool comparison_table(const json_t *adapter, long long now_ms, struct comparison_table *out)
{
    static const struct {
        const char *label, *key;
        enum spelling spelling;
    } measures[COMPARISON_ROWS] = {
        {"Version", "version", AS_ROLE},
        {"Requests", "requests", AS_COUNT},
        {"Errors", "error_share", AS_ERRORS},
        {"Mean first token", "mean_first_token_ms", AS_DURATION},
        {"Mean duration", "mean_duration_ms", AS_DURATION},
        {"Mean output tokens", "mean_output_tokens", AS_MEAN},
        {"Cut off by length", "cut_off_share", AS_PERCENT},
    };
    const json_t *comparison = json_field(adapter, "comparison");
    if (!comparison)
        return false;
    bool dated = json_field(comparison, "since_ms");
    double age_ms = fmax((double)now_ms - number_at(comparison, "since_ms"), 1000);
    snprintf(out->title, sizeof out->title, "Canary%s%s, %s", dated ? " for " : "",
             dated ? milliseconds(age_ms).text : "",
             true_at(json_field(adapter, "canary"), "guard") ? "guarded" : "not guarded");
    for (size_t i = 0; i < COMPARISON_ROWS; i++) {
        struct comparison_row *row = &out->rows[i];
        row->label = measures[i].label;
        spell(adapter, json_field(comparison, "live"), measures[i].key, measures[i].spelling,
              row->live, sizeof row->live);
        spell(adapter, json_field(comparison, "canary"), measures[i].key, measures[i].spelling,
              row->canary, sizeof row->canary);
    }
    return true;
}

const json_t *guard_verdict(const json_t *adapter, long long number)
{
    size_t i;
    const json_t *verdict;
    json_array_foreach (json_field(adapter, "ended_by_guard"), i, verdict)
        if (integer_at(verdict, "version") == number)
            return verdict;
    return NULL;
}

char *verdict_sentence(const json_t *adapter, const json_t *verdict, long long now_ms)
{
    double age_ms = fmax((double)now_ms - number_at(verdict, "time_ms"), 1000);
    return xasprintf("The guard ended the canary %s@%lld %s ago: %s", text_at(adapter, "name"),
                     integer_at(verdict, "version"), milliseconds(age_ms).text,
                     text_at(verdict, "reason"));
}
