#include "api/metrics/exposition.h"

#include <stdio.h>

void histogram_add(struct histogram *histogram, const struct buckets *buckets, double value)
{
    size_t bucket = 0;
    while (bucket < buckets->count && value > buckets->bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += value;
}

void expose_family(struct exposition *out, const char *name, const char *type, const char *help)
{
    out->family = name;
    expose_unlabel(out, 0);
    buffer_printf(&out->text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

size_t expose_label(struct exposition *out, const char *name, const char *value)
{
    size_t mark = out->labels.length;
    buffer_printf(&out->labels, "%c%s=\"", mark ? ',' : '{', name);
    for (const char *at = value; *at; at++) {
        if (*at == '\\' || *at == '"' || *at == '\n')
            buffer_append_byte(&out->labels, '\\');
        buffer_append(&out->labels, *at == '\n' ? "n" : at, 1);
    }
    buffer_append_byte(&out->labels, '"');
    return mark;
}

void expose_unlabel(struct exposition *out, size_t mark)
{
    buffer_truncate(&out->labels, mark);
}

void expose_sample(struct exposition *out, const char *suffix, double value)
{
    buffer_printf(&out->text, "%s%s%s%s %.15g\n", out->family, suffix, buffer_text(&out->labels),
                  out->labels.length ? "}" : "", value);
}

void expose_labelled(struct exposition *out, const char *label, const char *text, double value)
{
    size_t mark = expose_label(out, label, text);
    expose_sample(out, "", value);
    expose_unlabel(out, mark);
}

void expose_histogram(struct exposition *out, const struct histogram *histogram,
                      const struct buckets *buckets)
{
    uint64_t total = 0;
    for (size_t i = 0; i <= buckets->count; i++) {
        char bound[32] = "+Inf";
        if (i < buckets->count)
            snprintf(bound, sizeof bound, "%.15g", buckets->bounds[i]);
        total += histogram->counts[i];
        size_t mark = expose_label(out, "le", bound);
        expose_sample(out, "_bucket", (double)total);
        expose_unlabel(out, mark);
    }
    expose_sample(out, "_sum", histogram->sum);
    expose_sample(out, "_count", (double)total);
}

void exposition_free(struct exposition *out)
{
    buffer_free(&out->text);
    buffer_free(&out->labels);
}
