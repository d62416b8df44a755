/* exposition.h - Prometheus' text format. A zeroed struct is an empty text. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"

#define MAX_BUCKETS 24

struct exposition {
    struct buffer text;
    struct buffer labels; /* of the samples that follow */
    const char *family;
};

struct buckets {
    size_t count;
    double bounds[MAX_BUCKETS]; /* ascending, and each includes its own value */
};

/* The caller keeps its bucket bounds. A zeroed struct has seen nothing. */
struct histogram {
    uint64_t counts[MAX_BUCKETS + 1];
    double sum;
};

void histogram_add(struct histogram *histogram, const struct buckets *buckets, double value);

/* Starts a metric, with no labels. The name is borrowed until the next one. */
void expose_family(struct exposition *out, const char *name, const char *type, const char *help);

/* Adds a label, whose value can be any UTF-8. Returns the mark that takes it off again. */
size_t expose_label(struct exposition *out, const char *name, const char *value);
void expose_unlabel(struct exposition *out, size_t mark);

/* Samples of the present metric. `suffix` is "" or the like of "_count". */
void expose_sample(struct exposition *out, const char *suffix, double value);
void expose_labelled(struct exposition *out, const char *label, const char *text, double value);
void expose_histogram(struct exposition *out, const struct histogram *histogram,
                      const struct buckets *buckets);

void exposition_free(struct exposition *out);
