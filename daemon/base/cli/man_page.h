/* man_page.h - writes a manual page: a template, with the parts that come from a program's tables.
 */
#pragma once

/* Prints text so that roff takes none of it for a request. */
void page_text(const char *text);

/* Starts an item of a list: the name in bold, then what it takes in italics. */
void page_item(const char *dashes, const char *name, const char *operands);

/* An item's first line alone. */
void page_tag(const char *dashes, const char *name, const char *operands);

/* Copies standard input to standard output, with @VERSION@ filled in, and `print_tables` in place
 * of the line @TABLES@. Returns the exit status. */
int page_write(void (*print_tables)(void));
