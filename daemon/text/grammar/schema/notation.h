/* notation.h - the ways in which models write a call's arguments, for grammars and for parsers. */
#pragma once

#include "base/json/json.h"
#include "text/span.h"

#define GEMMA_QUOTE "<|\"|>"
#define XML_KEY_START "<parameter="
#define XML_VALUE_END "</parameter>"

enum notation {
    NOTATION_JSON,
    NOTATION_GEMMA, /* JSON with bare, sorted keys, and strings unescaped between GEMMA_QUOTEs */
    NOTATION_XML,   /* an object, as a <parameter=key> element for each member */

    /* What such an element holds. */
    NOTATION_XML_TEXT,  /* a string without quotes or escapes, or null */
    NOTATION_XML_VALUE, /* JSON, or Python's True, False or None */
};

enum value_type {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

/* 0 for Infinity and NaN, which JSON can't write. */
unsigned value_type_of(const json_t *value);

/* Every type that a member of an object may have under the schema, and perhaps more: it does a
 * bounded amount of work, and never fails. The schema may be NULL or invalid. `key` is NULL for a
 * member that is not declared. */
unsigned schema_member_types(const json_t *schema, const struct span *key);

/* Whether a grammar writes a member of these types as NOTATION_XML_TEXT. Where a string could be
 * taken for a number or a list, it is quoted instead. */
static inline bool types_are_plain_text(unsigned types)
{
    return (types | TYPE_NULL) == (TYPE_STRING | TYPE_NULL);
}
