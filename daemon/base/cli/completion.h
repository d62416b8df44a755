/* completion.h - the answer to `PROGRAM --complete WORD...`, which the shells' scripts ask.
 *
 * The words are the command line up to the cursor, unquoted, and the last is the one being typed.
 * Each line of the answer is a candidate for that whole word, a tab, and a description. A line
 * without a candidate says that file names fit.
 */
#pragma once

#include <stddef.h>

struct completion {
    const char *word; /* as far as it is typed */
    size_t kept;      /* its bytes before the part to complete, as with "--dtype=" */
};

/* Prints the candidate if it continues what is typed, and is safe to show in a terminal. */
void completion_offer(struct completion at, const char *candidate, const char *description);
void completion_offer_option(struct completion at, const char *name, const char *description);

/* What fits a placeholder of the help: the lower-case words of "auto|cpu|cuda[:N]", and files for
 * DIR, FILE, PATH and SOURCE. */
void completion_offer_values(struct completion at, const char *placeholder);
