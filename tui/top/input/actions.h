/* actions.h - the changes that an operator can make: what each asks first, sends and reports. */
#pragma once

#include "tui/top/console.h"

/* `key` tells apart the keys that share a handler. */
typedef void key_handler(struct console *console, int key);

/* Each acts at once, or opens the dialog that asks. */
key_handler act_preload, act_evict, act_pin, act_add, act_versions, act_promote, act_roll_back,
    act_remove, act_fraction, act_cancel;

/* These run when the user says yes in a dialog. */
key_handler consent_confirm, consent_evict, consent_remove, consent_add, consent_fraction;

/* Reports the daemon's answer, or the error if it is NULL, and frees the action. */
void actions_conclude(struct console *console, struct action *action, const json_t *reply,
                      const struct error *err);

/* Reports an import that was started here, once it has ended. */
void actions_follow_import(struct console *console, const json_t *job);
