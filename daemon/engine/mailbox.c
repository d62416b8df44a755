#include "engine/mailbox.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/size.h"

/* What these tokens become fits a socket's buffer, even with all their alternatives. */
#define LETTERS_PER_DELIVERY 32
/* A few full steps. */
#define MOST_LETTERS_OVERDUE 1024

/* For one of the two kinds of listener. It owns what its pointers lead to. */
struct letter {
    request_listener *on_event;
    command_listener *on_outcome;
    void *context;
    struct request_event event;
    struct error *err;
    float *values; /* the end's */
};

struct tray {
    struct letter *letters;
    size_t count;
    size_t capacity;
};

/* The trays change places, so that posting a step's tokens allocates nothing. */
struct mailbox {
    int descriptor;
    pthread_mutex_t lock;
    struct tray posted;
    bool woken;         /* since the trays last changed places */
    size_t undelivered; /* the last letters of `taken`; only the delivering thread changes it */
    struct tray taken;  /* that thread's */
};

struct mailbox *mailbox_new(struct error *err)
{
    int descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (descriptor < 0) {
        error_set_errno(err, "create an eventfd");
        return NULL;
    }
    struct mailbox *mailbox = xcalloc(1, sizeof *mailbox);
    mailbox->descriptor = descriptor;
    pthread_mutex_init(&mailbox->lock, NULL);
    return mailbox;
}

int mailbox_descriptor(const struct mailbox *mailbox)
{
    return mailbox->descriptor;
}

static void empty(struct tray *tray)
{
    for (size_t i = 0; i < tray->count; i++) {
        free((void *)tray->letters[i].event.token.top);
        free((void *)tray->letters[i].event.end);
        free(tray->letters[i].err);
        free(tray->letters[i].values);
    }
    tray->count = 0;
}

void mailbox_free(struct mailbox *mailbox)
{
    if (!mailbox)
        return;
    empty(&mailbox->posted);
    free(mailbox->posted.letters);
    empty(&mailbox->taken);
    free(mailbox->taken.letters);
    close(mailbox->descriptor);
    pthread_mutex_destroy(&mailbox->lock);
    free(mailbox);
}

static void take_posted(struct mailbox *mailbox)
{
    empty(&mailbox->taken);
    pthread_mutex_lock(&mailbox->lock);
    struct tray posted = mailbox->posted;
    mailbox->posted = mailbox->taken;
    mailbox->taken = posted;
    mailbox->undelivered = posted.count;
    mailbox->woken = false;
    pthread_mutex_unlock(&mailbox->lock);
}

bool mailbox_deliver(struct mailbox *mailbox)
{
    eventfd_t wakes;
    eventfd_read(mailbox->descriptor, &wakes);
    if (mailbox->undelivered == 0)
        take_posted(mailbox);

    size_t first = mailbox->taken.count - mailbox->undelivered;
    size_t count = MIN(mailbox->undelivered, LETTERS_PER_DELIVERY);
    const struct letter *letters = mailbox->taken.letters;
    for (size_t i = first; i < first + count; i++)
        if (letters[i].on_event)
            letters[i].on_event(letters[i].context, &letters[i].event);
        else
            letters[i].on_outcome(letters[i].context, letters[i].err);

    pthread_mutex_lock(&mailbox->lock);
    mailbox->undelivered -= count;
    bool more = mailbox->undelivered > 0 || mailbox->woken;
    pthread_mutex_unlock(&mailbox->lock);
    if (more)
        eventfd_write(mailbox->descriptor, 1);
    return more;
}

bool mailbox_is_behind(struct mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    size_t overdue = mailbox->undelivered + (mailbox->woken ? mailbox->posted.count : 0);
    pthread_mutex_unlock(&mailbox->lock);
    return overdue > MOST_LETTERS_OVERDUE;
}

static void post(struct mailbox *mailbox, const struct letter *letter)
{
    pthread_mutex_lock(&mailbox->lock);
    struct tray *tray = &mailbox->posted;
    tray->letters = array_reserve(tray->letters, &tray->capacity, tray->count + 1, sizeof *letter);
    tray->letters[tray->count++] = *letter;
    pthread_mutex_unlock(&mailbox->lock);
}

static void *copy_of(const void *bytes, size_t size_bytes)
{
    return bytes && size_bytes ? xmemdup(bytes, size_bytes) : NULL;
}

void mailbox_post_event(struct mailbox *mailbox, request_listener *listener, void *context,
                        const struct request_event *event)
{
    struct letter letter = {.on_event = listener, .context = context, .event = *event};
    letter.event.token.top =
        copy_of(event->token.top, event->token.top_count * sizeof *event->token.top);
    struct request_end *end = copy_of(event->end, sizeof *event->end);
    if (end)
        end->values = letter.values = copy_of(end->values, end->value_count * sizeof *end->values);
    letter.event.end = end;
    post(mailbox, &letter);
}

void mailbox_post_outcome(struct mailbox *mailbox, command_listener *listener, void *context,
                          const struct error *err)
{
    post(mailbox, &(struct letter){
                      .on_outcome = listener,
                      .context = context,
                      .err = copy_of(err, sizeof *err),
                  });
}

void mailbox_wake(struct mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    bool due = mailbox->posted.count > 0 && !mailbox->woken;
    mailbox->woken |= due;
    pthread_mutex_unlock(&mailbox->lock);
    if (due)
        eventfd_write(mailbox->descriptor, 1);
}
