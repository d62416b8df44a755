/* actor.h - on whose behalf a thread is working, for the record of who changed what.
 *
 * The router sets it for each request, and a job inherits it from the thread that adds the job. So
 * the code that makes a change needs no argument for it, and a new route can't forget it.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* A zeroed struct is lorad itself. */
struct actor {
    bool is_user;
    uid_t user;
    char name[72]; /* of any other */
};

struct actor actor_named(const char *format, ...) __attribute__((format(printf, 1, 2)));

struct actor actor_current(void);

/* Returns the one before, to be set again when the work is done. */
struct actor actor_set(struct actor actor);

/* "user alice", "key acme" or "lorad". Looking up a user's name may block. The caller frees it. */
char *actor_text(struct actor actor);
