/* canary.h - the dialog that starts, widens, promotes and ends a canary. All four are a share: 0%
 * ends it and 100% makes it live.
 *
 * The dialog's target is {"name", "version", "live", "running"}, where the last says whether that
 * version was the canary when it opened.
 */
#pragma once

#include "tui/top/input/actions.h"

key_handler act_canary;        /* on the selected name */
key_handler act_chosen_canary; /* on the version that is chosen in the list of them */
key_handler control_canary_share, control_canary_guard, consent_canary;

/* Once the daemon has told the canary's share and guard, they become the dialog's first values. */
void canary_dialog_fill(struct console *console, json_t *adapter);

/* The number in the dialog, if it is one from 0 to 100. */
bool canary_dialog_percent(const struct dialog *dialog, double *out);
