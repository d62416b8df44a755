/* tally.h - one version's results, added up as they arrive, alone and against a reference. */
#pragma once

#include "base/json/json.h"
#include "tui/eval/statistics.h"

#define WORST_ROWS 5

/* The JSON is held. */
struct worse_row {
    double change;
    json_t *row, *result, *reference;
};

/* Set the first three fields and zero the rest. */
struct tally {
    char *name;
    long long version; /* 0 for the base or a mix */
    bool classifies;

    uint64_t rows, tokens;
    double loss;
    uint64_t generated, exact_matches, valid_json, cut_off;
    uint64_t correct;

    struct paired_losses pairs;
    uint64_t gained, lost;
    struct worse_row worst[WORST_ROWS]; /* the worst first */
    size_t worst_count;
};

/* The results are the daemon's for that row. The reference has none of its own, so NULL. */
void tally_add(struct tally *tally, json_t *row, json_t *result, json_t *reference);
void tally_free(struct tally *tally);

/* New JSON: an item of the report's `versions`, and one of its `comparisons`. */
json_t *tally_summary(const struct tally *tally);
json_t *tally_comparison(const struct tally *tally, const struct tally *reference, double margin,
                         bool enough_rows);
