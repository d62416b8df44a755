/* statistics.h - the difference between two versions on the same rows, with its 95% confidence
 * interval. Rows are taken to be independent. Only sums are kept, so any number of them fits. */
#pragma once

#include <stdint.h>

struct interval {
    double difference;
    double low, high; /* NAN with fewer than two rows */
};

/* ---- Loss. A zeroed struct has no rows. */

struct paired_losses {
    uint64_t rows;
    double mean_change, mean_tokens;
    double change_squares, token_squares, products; /* of deviations from those means */
};

/* `change` is the row's summed loss less that of the reference, which has `tokens` for it. */
void paired_losses_add(struct paired_losses *pairs, double change, double tokens);

/* Of the mean loss for each token. A row's tokens depend on each other, so the standard error is
 * clustered by row. With rows of one length this is the paired t-test's interval. */
struct interval paired_losses_interval(const struct paired_losses *pairs);

/* ---- Accuracy */

/* `gained` rows are right only for the version, and `lost` ones only for the reference. The
 * interval is Bonett and Price's, which does not shrink to nothing when few rows differ. */
struct interval paired_accuracy_interval(uint64_t rows, uint64_t gained, uint64_t lost);
