/* slips.h - warns of misspelt LORAD_* variables, which would silently do nothing. */
#pragma once

/* Only near misses are logged: loractl and Kubernetes have LORAD_ variables of their own. */
void warn_of_misspelt_variables(void);
