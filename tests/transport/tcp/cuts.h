/* Two ranks on two made-up hosts exchange messages, puts and atomics while a third process cuts
 * their connection again and again. Every byte is checked, and every atomic counts once. */
#pragma once

enum cut_kind { CUT_RESET = 1 << 0, CUT_LINK_DOWN = 1 << 1 };

/* `setting` is one more of each rank's, or NULL. */
void traffic_survives_cuts(unsigned cuts, unsigned kinds, const char *setting);

/* For the tests' own use. Host 1 answers all that comes by eth0 with a reset, until it is healed.
 */
void resets_begin(void);
void resets_end(void);
