/* man_page.c - fills lorad.8.in from the table of options. */
#include <stdio.h>

#include "app/options/table.h"
#include "daemon/base/cli/man_page.h"

static void print_tables(void)
{
    for (const struct option_row *row = option_rows; row < option_rows + option_row_count; row++) {
        if (row->heading) {
            fputs(".SS ", stdout);
            page_text(row->heading);
            putchar('\n');
        }
        page_item("--", row->name, row->operand);
        page_text(row->help);
        if (row->fallback) {
            fputs(" (default: ", stdout);
            page_text(row->fallback);
            putchar(')');
        }
        putchar('\n');
    }
}

int main(void)
{
    return page_write(print_tables);
}
