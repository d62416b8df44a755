/* man_page.c - fills loractl.1.in from the tables of commands and options. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "daemon/base/cli/man_page.h"
#include "tui/cli/command.h"

static void print_option(const struct option_row *row)
{
    char dashes[] = {'-', row->letter, ',', ' ', '-', '-', '\0'};
    page_item(row->letter ? dashes : "--", row->name, row->value_name);
    page_text(row->help);
    putchar('\n');
}

static void print_examples(const char *lines)
{
    puts(".PP\n.EX");
    char *copy = xstrdup(lines), *rest = copy;
    for (char *line; (line = strsep(&rest, "\n"));) {
        fputs("loractl ", stdout);
        page_text(line);
        putchar('\n');
    }
    free(copy);
    puts(".EE");
}

static void print_command(const struct command *command)
{
    if (command->heading)
        printf(".SS %s\n", command->heading);
    puts(".PP"); /* As an item, a short name would share a line with its summary. */
    page_tag("", command->name, command->operands);
    puts(".RS");
    page_text(command->summary);
    putchar('\n');
    for (enum option option = 0; option < OPTION_COUNT; option++)
        if (command->options >> option & 1)
            print_option(&option_rows[option]);
    print_examples(command->examples);
    puts(".RE");
}

static void print_tables(void)
{
    puts(".SH OPTIONS");
    for (enum option option = 0; option <= OPTION_HELP; option++)
        print_option(&option_rows[option]);
    puts(".SH COMMANDS");
    for (size_t i = 0; i < command_count; i++)
        print_command(&commands[i]);
}

int main(void)
{
    return page_write(print_tables);
}
