/* fraction.h - the adapter memory fraction, in the engine and in the catalog. */
#pragma once

#include "control/state.h"

/* Records the engine's fraction, for the next start. */
bool fraction_save(struct admin *admin, struct error *err);

/* Gives the engine the recorded one, if there is any. */
bool fraction_restore(struct admin *admin, struct error *err);
