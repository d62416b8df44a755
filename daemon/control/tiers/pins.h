/* pins.h - the pins in force. The catalog pins names, the engine pins content, and this file keeps
 * the two in step.
 *
 * Whoever changes a name's pin has the name's claim.
 */
#pragma once

#include "control/control.h"

/* Keeps the version on the device, and blocks until it is there. Holds are counted. */
bool pin_hold(struct control *control, struct content *content, int64_t timeout_us,
              struct error *err);
void pin_release(struct control *control, struct content *content);

/* Makes the version the one that the name pins, in place of any other. NULL ends the name's pin. */
bool pin_move(struct control *control, const char *name, struct content *content,
              int64_t timeout_us, struct error *err);

/* Brings the name's pin in line with the catalog: its live version if it is pinned, else none. */
bool pin_settle(struct control *control, const char *name, int64_t timeout_us, struct error *err);

bool pin_is_in_force(struct control *control, const char *name);

void pins_free(struct control *control);
