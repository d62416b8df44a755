#include "base/cli/completion.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/utf8.h"

void completion_offer(struct completion at, const char *candidate, const char *description)
{
    const char *typed = at.word + at.kept;
    if (!*candidate || !text_starts_with(candidate, typed))
        return;
    struct buffer shown = {0};
    utf8_append_escaped(&shown, candidate, strlen(candidate));
    if (strcmp(buffer_text(&shown), candidate) == 0)
        printf("%.*s%s\t%s\n", (int)at.kept, at.word, candidate, description);
    buffer_free(&shown);
}

void completion_offer_option(struct completion at, const char *name, const char *description)
{
    char *option = xasprintf("--%s", name);
    completion_offer(at, option, description);
    free(option);
}

static void offer_files(void)
{
    puts("\tfiles");
}

void completion_offer_values(struct completion at, const char *placeholder)
{
    char *copy = xstrdup(placeholder), *rest = copy;
    for (char *word; (word = strsep(&rest, "|"));) {
        word[strcspn(word, "[")] = '\0';
        if (islower((unsigned char)*word))
            completion_offer(at, word, "");
    }
    free(copy);
    if (strstr(placeholder, "DIR") || strstr(placeholder, "FILE") || strstr(placeholder, "PATH") ||
        strstr(placeholder, "SOURCE"))
        offer_files();
}
