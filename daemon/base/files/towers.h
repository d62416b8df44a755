/* towers.h - the parts of a checkpoint that no text answer depends on: encoders of images and
 * audio, their projectors, and the head for multi-token prediction (MTP). */
#pragma once

#include <stdbool.h>

/* By the first step of the tensor's name after any "model.", so that no name within the text model
 * can match. */
bool is_tower_tensor(const char *name);
