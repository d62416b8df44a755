/* json.h - wrappers around jansson, which take the input that jansson alone would refuse. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Parses one value; `what` names the source in the error. Beyond jansson's defaults it takes a
 * byte order mark, \u0000 in strings, and what Python writes: Infinity and NaN (read as null),
 * integers up to 2^64 - 1 (read as the int64_t of the same bits) and larger ones (read as reals).
 * The digests of stored versions depend on that reading. */
json_t *json_parse(const char *text, size_t length, const char *what, struct error *err);

/* json_parse for what people edit, which refuses a key that an object has twice. */
json_t *json_parse_unique(const char *text, size_t length, const char *what, struct error *err);

/* json_parse for what clients send, where those numbers must keep their values. jansson has no
 * type for them, so each becomes a "wide number": an object whose only member holds its spelling,
 * under a key that Unicode reserves for a program's own use. json_append and the typed readers
 * below treat it as a number. */
json_t *json_parse_exact(const char *text, size_t length, const char *what, struct error *err);

/* The spelling of a wide number, or NULL for any other value. */
const char *json_wide_number(const json_t *value);

/* The same, but NULL for Infinity and NaN too. */
const char *json_wide_integer(const json_t *value);

/* Orders the spellings of two integers, as strcmp does texts. */
int json_compare_digits(const char *a, const char *b);

/* An integer, which is wide if it has to be. */
json_t *json_unsigned(uint64_t value);

/* Parses a file that must hold an object. */
json_t *json_parse_file(const char *path, struct error *err);

/* A string from any bytes, with U+FFFD for what is not UTF-8. Never NULL. */
json_t *json_bytes(const char *bytes, size_t length);

/* The same for a C string; NULL gives JSON's null. */
json_t *json_text(const char *text);

/* A number, or null when it is not finite. */
json_t *json_finite(double value);

/* A duration in milliseconds, or null for a negative one. */
json_t *json_milliseconds(int64_t duration_us);

/* Sets a member whose key is known to be UTF-8. The first takes the reference to the value. */
void json_put(json_t *object, const char *key, json_t *value);
void json_put_count(json_t *object, const char *key, uint64_t count);

/* Appends the compact form. */
void json_append(struct buffer *out, const json_t *value);

/* The same, with the seventeen digits that any double reads back from. */
void json_append_in_full(struct buffer *out, const json_t *value);

/* The member, or NULL when it is absent or null: clients and configs write null for "unset". */
json_t *json_field(const json_t *object, const char *key);

/* Typed members. An unset one leaves *out as it is. A wrong type or a value outside the range is
 * ERR_INVALID with the key as the field. An integer may be written as 16.0. A string must hold no
 * NUL, and stays owned by the object. */
bool json_read_bool(const json_t *object, const char *key, bool *out, struct error *err);
bool json_read_integer(const json_t *object, const char *key, int64_t lowest, int64_t highest,
                       int64_t *out, struct error *err);
bool json_read_count(const json_t *object, const char *key, uint32_t lowest, uint32_t highest,
                     uint32_t *out, struct error *err);
bool json_read_number(const json_t *object, const char *key, double lowest, double highest,
                      double *out, struct error *err);
bool json_read_string(const json_t *object, const char *key, const char **out, struct error *err);

/* Whether the value is a number, wide or not, and the nearest double. */
bool json_as_number(const json_t *value, double *out);

/* Whether the value is an integer, however written, and which. */
bool json_as_integer(const json_t *value, int64_t *out);
