#include "base/cli/suggestion.h"

#include <ctype.h>
#include <string.h>

#include "base/size.h"

#define LONGEST_NAME 255

/* The Levenshtein distance, without regard to case, keeping one row of its table. It gives up
 * at `limit`, which most of a large catalog's names reach within a few letters. */
static size_t edit_distance(const char *a, const char *b, size_t b_length, size_t limit)
{
    for (; *a && *a == *b; b_length--) /* A shared start adds no distance. */
        a++, b++;
    size_t row[LONGEST_NAME + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        size_t least = row[0];
        for (size_t j = 1; j <= b_length; j++) {
            size_t replace =
                diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = MIN(replace, MIN(row[j], row[j - 1]) + 1);
            least = MIN(least, row[j]);
        }
        if (least >= limit)
            return limit;
    }
    return row[b_length];
}

struct suggestion suggestion_for(const char *typed)
{
    /* One slip is always near enough, and one more for every three letters. */
    return (struct suggestion){.typed = typed, .distance = 2 + strlen(typed) / 3};
}

void suggestion_consider(struct suggestion *suggestion, const char *candidate)
{
    size_t length = strlen(candidate);
    if (length > LONGEST_NAME || strlen(suggestion->typed) > LONGEST_NAME)
        return;
    size_t distance = edit_distance(suggestion->typed, candidate, length, suggestion->distance);
    if (distance < suggestion->distance) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}
