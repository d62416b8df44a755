#include "app/options/completion.h"

#include <string.h>

#include "app/options/table.h"
#include "base/cli/completion.h"

/* The row for "--name" or "--name=value", or NULL. */
static const struct option_row *row_of(const char *word)
{
    if (strncmp(word, "--", 2) != 0)
        return NULL;
    size_t length = strcspn(word + 2, "=");
    for (const struct option_row *row = option_rows; row < option_rows + option_row_count; row++)
        if (strlen(row->name) == length && strncmp(row->name, word + 2, length) == 0)
            return row;
    return NULL;
}

/* The option that would take the word after these as a value, or NULL. */
static const struct option_row *open_row(char **words, size_t count)
{
    size_t after = count;
    while (after > 0 && strncmp(words[after - 1], "--", 2) != 0)
        after--;
    const struct option_row *row = after > 0 ? row_of(words[after - 1]) : NULL;
    if (!row || row->kind == OPTION_SWITCH)
        return NULL;
    return option_takes_several(row) || (after == count && !strchr(words[after - 1], '=')) ? row
                                                                                           : NULL;
}

void options_complete(char **words, size_t count)
{
    struct completion at = {.word = words[count - 1]};
    const struct option_row *row = *at.word == '-' ? NULL : open_row(words, count - 1);
    if (*at.word == '-' && strchr(at.word, '=')) {
        row = row_of(at.word);
        at.kept = strcspn(at.word, "=") + 1;
    }
    if (row) {
        completion_offer_values(at, row->operand);
        return;
    }
    if (at.kept)
        return;

    if (count == 1)
        completion_offer(at, "plan", "print the memory plan and exit");
    bool planning = strcmp(words[0], "plan") == 0;
    for (row = option_rows; row < option_rows + option_row_count; row++)
        if (planning || !row->plan_only)
            completion_offer_option(at, row->name, row->help);
}
