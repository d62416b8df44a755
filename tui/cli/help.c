/* help.c - --help, from the tables. */
#include <string.h>

#include "tui/cli/command.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"

static void print_options(const char *heading, uint64_t options)
{
    printf("\n%s:\n", heading);
    struct grid grid = grid_start("||");
    for (enum option option = 0; option < OPTION_COUNT; option++) {
        const struct option_row *row = &option_rows[option];
        if (!(options >> option & 1))
            continue;
        char letter[] = {'-', row->letter, ',', ' ', '\0'};
        grid_add(&grid, "%s", "");
        grid_add(&grid, "%s--%s %s", row->letter ? letter : "", row->name, row->value_name);
        grid_add(&grid, "%s", row->help);
    }
    grid_finish(&grid);
}

static void print_examples(const char *lines)
{
    puts("\nExamples:");
    for (; *lines; lines += *lines == '\n') {
        size_t length = strcspn(lines, "\n");
        printf("  loractl %.*s\n", (int)length, lines);
        lines += length;
    }
}

static void print_commands(void)
{
    puts("Usage: loractl [--socket PATH] [--json] COMMAND ...\n\nOperates a running lorad.");
    struct grid grid = grid_start("||");
    for (const struct command *command = commands; command < commands + command_count; command++) {
        if (command->heading) {
            grid_finish(&grid);
            printf("\n%s:\n", command->heading);
            grid = grid_start("||");
        }
        grid_add(&grid, "%s", "");
        grid_add(&grid, "%s %-*s", command->name, 23 - (int)strlen(command->name),
                 command->operands);
        grid_add(&grid, "%s", command->summary);
    }
    grid_finish(&grid);
    print_options("Options", WITH(HELP) * 2 - 1);
    print_examples("add sql ./sql-lora\nchat sql 'List the ten newest orders'\npromote --help");
    puts("\nExit status: 0 done, 1 refused or failed, 2 usage, 3 no daemon.");
}

void print_help(const struct command *command)
{
    if (!command) {
        print_commands();
        return;
    }
    printf("Usage: loractl %s%s%s%s\n\n  %s\n", command->name, *command->operands ? " " : "",
           command->operands, command->options ? " [options]" : "", command->summary);
    if (command->options)
        print_options("Options", command->options);
    print_examples(command->examples);
}
