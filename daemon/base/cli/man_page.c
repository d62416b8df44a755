#include "daemon/base/cli/man_page.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/release.h"

void page_text(const char *text)
{
    fputs("\\&", stdout);
    for (; *text; text++) {
        const char *escape = *text == '\\'   ? "\\e"
                             : *text == '-'  ? "\\-"
                             : *text == '\'' ? "\\(aq"
                             : *text == '`'  ? "\\(ga"
                             : *text == '^'  ? "\\(ha"
                             : *text == '~'  ? "\\(ti"
                             : *text == '|'  ? "|\\:" /* a line may break here */
                             : *text == '\n' ? "\n\\&"
                                             : NULL;
        if (escape)
            fputs(escape, stdout);
        else
            putchar(*text);
    }
}

void page_tag(const char *dashes, const char *name, const char *operands)
{
    fputs("\\fB", stdout);
    page_text(dashes);
    page_text(name);
    fputs(*operands ? "\\fR \\fI" : "", stdout);
    page_text(operands);
    puts("\\fR");
}

void page_item(const char *dashes, const char *name, const char *operands)
{
    puts(".TP");
    page_tag(dashes, name, operands);
}

int page_write(void (*print_tables)(void))
{
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        const char *version = strstr(line, "@VERSION@");
        if (strcmp(line, "@TABLES@\n") == 0)
            print_tables();
        else if (version)
            printf("%.*s" LORAD_VERSION "%s", (int)(version - line), line,
                   version + strlen("@VERSION@"));
        else
            fputs(line, stdout);
    }
    free(line);
    return fflush(stdout) != 0 || ferror(stdout) || ferror(stdin);
}
