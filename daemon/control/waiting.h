/* waiting.h - how a command's thread waits. Every wait here ends when the daemon stops. */
#pragma once

#include "control/control.h"

#define NO_DEADLINE 0

/* With the lock held: waits for `changed`. False once the deadline has passed or the daemon stops.
 */
bool wait_for_change(struct control *control, int64_t deadline_us);

/* ---- Outcomes: what another thread will report, perhaps after the waiter has given up */

struct outcome {
    struct control *control;
    int holders; /* the waiter, and the reporter until it has reported */
    bool known;
    struct error error;
};

/* Zeroed memory for a struct that starts with an outcome. */
void *outcome_new(struct control *control, size_t size_bytes);

/* The reporter's one call. */
command_listener outcome_report;

bool outcome_wait(struct outcome *outcome, int64_t deadline_us, struct error *err);

/* The waiter's last call. */
void outcome_release(struct outcome *outcome);

/* Waits, then releases. */
bool outcome_finish(struct outcome *outcome, struct error *err);

/* ---- The engines and the host cache */

/* On every replica, or on a set of them. */
struct outcome *command_start(struct control *control, struct engine_command command);
bool command_run(struct control *control, struct engine_command command, struct error *err);
bool command_run_on(struct control *control, uint64_t which, struct engine_command command,
                    struct error *err);

bool load_to_host(struct control *control, struct content *content, int64_t timeout_us,
                  struct error *err);

/* ---- Claims. Changing a name takes several steps, and one command at a time makes them. The name
 * is borrowed until it is given up. */

bool name_claim(struct control *control, const char *name, int64_t timeout_us, struct error *err);
void name_give_up(struct control *control, const char *name);
