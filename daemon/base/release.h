/* release.h - which release of lorad this is. */
#pragma once

#define LORAD_VERSION "0.2.0"
