/* trends.h - a sample of the traffic each second, so that a console's graphs are full on opening.
 */
#pragma once

#include "control/state.h"

struct trends *trends_new(void); /* for free() */

/* A job whose context is the admin. It samples until that stops. */
void trends_record(void *context);
