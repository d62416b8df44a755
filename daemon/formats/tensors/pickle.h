/* pickle.h - reads the pickle that torch.save writes, as data.
 *
 * Nothing is imported, called or built. A global is kept as a tag and a call as a node with its
 * arguments, and a global that a dictionary of tensors does not need is refused.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum pickle_kind {
    PICKLE_CONSTANT, /* None, True or False */
    PICKLE_INTEGER,
    PICKLE_STRING,
    PICKLE_GLOBAL, /* `integer` is an enum pickle_global */
    PICKLE_TUPLE,
    PICKLE_DICT,       /* keys and values take turns in `items` */
    PICKLE_CALL,       /* of the global in `integer`, with `items` as arguments */
    PICKLE_PERSISTENT, /* `items` identify data outside the pickle */
    PICKLE_MARK,
};

enum pickle_global {
    GLOBAL_ORDERED_DICT,
    GLOBAL_REBUILD_TENSOR,
    GLOBAL_REBUILD_PARAMETER,
    GLOBAL_F32_STORAGE,
    GLOBAL_F16_STORAGE,
    GLOBAL_BF16_STORAGE,
};

/* Values may be shared and may form cycles. */
struct pickle_value {
    enum pickle_kind kind;
    int64_t integer;
    char *text;
    struct pickle_value **items;
    size_t count;
    size_t capacity;
    struct pickle_value *previous; /* all of a pickle's values form a list, to be freed */
};

struct pickle {
    const struct pickle_value *root;
    struct pickle_value *last;
};

/* Free *out whatever the result. */
bool pickle_read(const uint8_t *bytes, size_t size_bytes, struct pickle *out, struct error *err);
void pickle_free(struct pickle *pickle);
