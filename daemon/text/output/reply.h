/* reply.h - what a model said, as a list of typed parts that grows while it speaks.
 *
 * Parts never overlap: only the last can be open, and a text or a reasoning is never empty. A
 * reader that follows with a cursor sees each part open, then gain text, then close.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

enum part_kind {
    PART_TEXT,
    PART_REASONING,
    PART_CALL,
};

struct part {
    enum part_kind kind;
    struct buffer text; /* of a call, its arguments as JSON */
    bool closed;

    /* Of a call. */
    char id[32];
    char *name;
    size_t call_index; /* among the reply's calls */
    bool cut;          /* the reply ended inside its arguments */
};

/* A zeroed struct is an empty reply. */
struct reply {
    struct part *parts;
    size_t count;
    size_t capacity;
    size_t call_count;
};

/* Adds to the open part of this kind, or opens one. A call must be open already. */
void reply_add(struct reply *reply, enum part_kind kind, const char *text, size_t length);

/* Opens a call with a random id. A short one has nine letters and digits. */
void reply_open_call(struct reply *reply, const char *name, bool short_id);

/* Closes the open part, if there is one. */
void reply_close(struct reply *reply);

/* The same when the model has stopped, so that a call that is still open is cut. */
void reply_end(struct reply *reply);
void reply_free(struct reply *reply);

/* ---- Reading */

struct part_event {
    enum {
        PART_OPEN,
        PART_DELTA,
        PART_CLOSE
    } step;
    size_t index;            /* of the part in the reply */
    const struct part *part; /* as it is now, which may be ahead of this event */
    const char *text;        /* of a delta, which is never empty */
    size_t length;
};

/* A zeroed cursor is at the start. */
struct reply_cursor {
    size_t index;
    bool opened;
    size_t bytes;
};

/* False once the cursor has caught up. The event lasts until the reply next changes. */
bool reply_next(const struct reply *reply, struct reply_cursor *cursor, struct part_event *event);

/* Appends the text that parts of this kind have gained since the cursor. */
void reply_join(const struct reply *reply, struct reply_cursor since, enum part_kind kind,
                struct buffer *out);

/* A cursor that has caught up. */
struct reply_cursor reply_cursor_at_end(const struct reply *reply);
