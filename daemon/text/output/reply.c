#include "text/output/reply.h"

#include <event2/util.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define SHORT_ID_LENGTH 9
#define LONG_ID_LENGTH 24

static struct part *open_part(const struct reply *reply)
{
    struct part *last = reply->count ? &reply->parts[reply->count - 1] : NULL;
    return last && !last->closed ? last : NULL;
}

void reply_close(struct reply *reply)
{
    struct part *part = open_part(reply);
    if (part)
        part->closed = true;
}

void reply_end(struct reply *reply)
{
    struct part *part = open_part(reply);
    if (part)
        part->cut = part->kind == PART_CALL;
    reply_close(reply);
}

static struct part *add_part(struct reply *reply, enum part_kind kind)
{
    reply_end(reply);
    reply->parts =
        array_reserve(reply->parts, &reply->capacity, reply->count + 1, sizeof *reply->parts);
    struct part *part = &reply->parts[reply->count++];
    *part = (struct part){.kind = kind};
    return part;
}

void reply_add(struct reply *reply, enum part_kind kind, const char *text, size_t length)
{
    if (length == 0)
        return;
    struct part *part = open_part(reply);
    if (!part || part->kind != kind)
        part = add_part(reply, kind);
    buffer_append(&part->text, text, length);
}

static void make_id(char *id, bool short_id)
{
    static const char alphabet[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    uint8_t bits[LONG_ID_LENGTH];
    evutil_secure_rng_get_bytes(bits, sizeof bits);
    char *at = stpcpy(id, short_id ? "" : "call_");
    for (size_t i = 0; i < (short_id ? SHORT_ID_LENGTH : LONG_ID_LENGTH); i++)
        *at++ = alphabet[bits[i] % (sizeof alphabet - 1)];
    *at = '\0';
}

void reply_open_call(struct reply *reply, const char *name, bool short_id)
{
    struct part *call = add_part(reply, PART_CALL);
    call->name = xstrdup(name);
    call->call_index = reply->call_count++;
    make_id(call->id, short_id);
}

void reply_free(struct reply *reply)
{
    for (size_t i = 0; i < reply->count; i++) {
        buffer_free(&reply->parts[i].text);
        free(reply->parts[i].name);
    }
    free(reply->parts);
}

/* ---- Reading */

bool reply_next(const struct reply *reply, struct reply_cursor *cursor, struct part_event *event)
{
    if (cursor->index == reply->count)
        return false;
    const struct part *part = &reply->parts[cursor->index];
    *event = (struct part_event){.index = cursor->index, .part = part, .text = ""};
    if (!cursor->opened) {
        event->step = PART_OPEN;
        cursor->opened = true;
    } else if (cursor->bytes < part->text.length) {
        event->step = PART_DELTA;
        event->text = part->text.data + cursor->bytes;
        event->length = part->text.length - cursor->bytes;
        cursor->bytes = part->text.length;
    } else if (part->closed) {
        event->step = PART_CLOSE;
        *cursor = (struct reply_cursor){.index = cursor->index + 1};
    } else {
        return false;
    }
    return true;
}

void reply_join(const struct reply *reply, struct reply_cursor since, enum part_kind kind,
                struct buffer *out)
{
    for (struct part_event event; reply_next(reply, &since, &event);)
        if (event.step == PART_DELTA && event.part->kind == kind)
            buffer_append(out, event.text, event.length);
}

struct reply_cursor reply_cursor_at_end(const struct reply *reply)
{
    const struct part *part = open_part(reply);
    return part ? (struct reply_cursor){reply->count - 1, true, part->text.length}
                : (struct reply_cursor){.index = reply->count};
}
