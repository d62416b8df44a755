#include "tui/eval/statistics.h"

#include <math.h>

#define CONFIDENCE 0.95
#define NORMAL_QUANTILE 1.959963984540054 /* for that, on both sides */

/* ---- Student's t */

/* The probability that |T| < sqrt(degrees) tan(angle). For whole degrees of freedom it is a finite
 * series: Abramowitz and Stegun, 26.7.3 and 26.7.4. */
static double t_coverage(double angle, uint64_t degrees)
{
    double cosine = cos(angle), term = degrees % 2 ? cosine : 1, sum = 0;
    for (uint64_t power = degrees % 2; power + 2 <= degrees && term > 1e-20; power += 2) {
        sum += term;
        term *= cosine * cosine * (double)(power + 1) / (double)(power + 2);
    }
    return degrees % 2 ? (angle + sin(angle) * sum) / M_PI_2 : sin(angle) * sum;
}

static double t_quantile(uint64_t degrees)
{
    double low = 0, high = M_PI_2;
    for (int i = 0; i < 52; i++) {
        double middle = (low + high) / 2;
        *(t_coverage(middle, degrees) < CONFIDENCE ? &low : &high) = middle;
    }
    return sqrt((double)degrees) * tan(high);
}

/* ---- Intervals */

/* Welford's updates, since plain sums of squares would cancel. */
void paired_losses_add(struct paired_losses *pairs, double change, double tokens)
{
    double rows = (double)++pairs->rows;
    double change_step = change - pairs->mean_change, token_step = tokens - pairs->mean_tokens;
    pairs->mean_change += change_step / rows;
    pairs->mean_tokens += token_step / rows;
    pairs->change_squares += change_step * (change - pairs->mean_change);
    pairs->token_squares += token_step * (tokens - pairs->mean_tokens);
    pairs->products += change_step * (tokens - pairs->mean_tokens);
}

struct interval paired_losses_interval(const struct paired_losses *pairs)
{
    double difference = pairs->mean_change / pairs->mean_tokens, rows = (double)pairs->rows;
    if (pairs->rows < 2)
        return (struct interval){difference, NAN, NAN};
    /* The sum over the rows of (change - difference * tokens) squared. */
    double residuals = pairs->change_squares - 2 * difference * pairs->products +
                       difference * difference * pairs->token_squares;
    double error = sqrt(fmax(residuals, 0) / (rows - 1) / rows) / pairs->mean_tokens;
    double reach = t_quantile(pairs->rows - 1) * error;
    return (struct interval){difference, difference - reach, difference + reach};
}

struct interval paired_accuracy_interval(uint64_t rows, uint64_t gained, uint64_t lost)
{
    double difference = ((double)gained - (double)lost) / (double)rows;
    if (rows < 2)
        return (struct interval){difference, NAN, NAN};
    double padded = (double)rows + 2;
    double gain = ((double)gained + 1) / padded, loss = ((double)lost + 1) / padded;
    double centre = gain - loss;
    double reach = NORMAL_QUANTILE * sqrt((gain + loss - centre * centre) / padded);
    return (struct interval){difference, fmax(centre - reach, -1), fmin(centre + reach, 1)};
}
