#include "base/json/size.h"

#define CONTAINER_VALUES 8

/* Whether a wide number is here: Infinity, NaN, or the last 19 digits of a long integer.
 * json_parse_exact makes an object of each, so they cost more. */
static bool marks_wide_number(const char *text, size_t length)
{
    size_t digits = 0;
    while (digits < length && digits <= 19 && text[digits] >= '0' && text[digits] <= '9')
        digits++;
    return digits == 19 || *text == 'I' || (*text == 'N' && length > 1 && text[1] == 'a');
}

size_t json_count_values(const char *text, size_t length)
{
    size_t count = 0;
    bool in_string = false;
    for (size_t at = 0; at < length; at++) {
        char byte = text[at];
        if (byte == '"')
            in_string = !in_string;
        else if (in_string)
            at += byte == '\\';
        else if (byte == '[' || byte == '{' || marks_wide_number(text + at, length - at))
            count += CONTAINER_VALUES;
        else
            count += byte == ',' || byte == ':';
    }
    return count;
}

bool json_check_values(size_t count, size_t limit, const char *what, struct error *err)
{
    return count <= limit ||
           fail(err, ERR_TOO_LARGE,
                "%s: more than %zu JSON values, counting an array or an object as %d", what, limit,
                CONTAINER_VALUES);
}
