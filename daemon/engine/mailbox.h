/* mailbox.h - carries engines' news to an event loop, which is woken once a step.
 *
 * Any number of engines may post to one mailbox. One thread delivers.
 */
#pragma once

#include "base/error.h"
#include "engine/request.h"

/* The error is NULL on success. */
typedef void command_listener(void *context, const struct error *err);

struct mailbox;

struct mailbox *mailbox_new(struct error *err);

/* Readable while there is something to deliver. */
int mailbox_descriptor(const struct mailbox *mailbox);

/* Calls the listeners, in the order of posting and with no lock held: they may call an engine,
 * but not deliver. It stops after a few, so that the loop can send what they wrote and attend to
 * others, and returns whether there is more. */
bool mailbox_deliver(struct mailbox *mailbox);

/* Stop the engines and deliver the rest first, so that every listener has had its end. */
void mailbox_free(struct mailbox *mailbox);

/* For the engine. Posting copies, and wakes nobody until mailbox_wake. */
void mailbox_post_event(struct mailbox *mailbox, request_listener *listener, void *context,
                        const struct request_event *event);
void mailbox_post_outcome(struct mailbox *mailbox, command_listener *listener, void *context,
                          const struct error *err);
void mailbox_wake(struct mailbox *mailbox);

/* Whether the loop is several steps behind. An engine then holds its next step back. */
bool mailbox_is_behind(struct mailbox *mailbox);
