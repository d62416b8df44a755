#include "app/options/slips.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "app/options/table.h"
#include "base/cli/suggestion.h"
#include "base/log.h"
#include "base/size.h"

#define PREFIX "LORAD_"
#define MOST_SLIPS 2

/* A variable's name without LORAD_. All names share that prefix, so it is not compared. */
struct stem {
    char text[64];
};

static struct stem stem_of(const char *option)
{
    struct stem stem;
    snprintf(stem.text, sizeof stem.text, "%s", option);
    for (char *letter = stem.text; *letter; letter++)
        *letter = *letter == '-' ? '_' : (char)toupper(*letter);
    return stem;
}

static void check_variable(const char *typed)
{
    struct suggestion suggestion = suggestion_for(typed);
    suggestion.distance = MIN(suggestion.distance, MOST_SLIPS + 1);
    struct stem nearest = {""};
    for (const struct option_row *row = option_rows; row < option_rows + option_row_count; row++) {
        struct stem stem = stem_of(row->name);
        if (strcmp(stem.text, typed) == 0)
            return;
        size_t before = suggestion.distance;
        if (!row->not_in_environment)
            suggestion_consider(&suggestion, stem.text);
        if (suggestion.distance < before)
            nearest = stem;
    }
    if (*nearest.text)
        log_warning(PREFIX "%s is ignored; did you mean " PREFIX "%s?", typed, nearest.text);
}

void warn_of_misspelt_variables(void)
{
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
            continue;
        const char *name = *entry + strlen(PREFIX);
        struct stem typed;
        snprintf(typed.text, sizeof typed.text, "%.*s", (int)strcspn(name, "="), name);
        check_variable(typed.text);
    }
}
