/* The value of one setting: from text to its field, and back. */
#pragma once

#include "base/common.h"

#define SPACES " \t\r\n\v\f"

enum { TEXT_ROOM = 256 };

enum setting_type { STRING, SECRET, SWITCH, CHOICE, SET, NUMBER, CODE, SIZE, TIME, PORTS };

/* A word and what it stands for. A list ends with a NULL name, and may go on, to a second NULL,
 * with spellings that are accepted but never shown. */
struct word {
    const char *name;
    uint64_t value;
};

struct setting {
    const char *name;
    enum setting_type type;
    size_t offset;
    const char *fallback; /* the default, as it is shown; NULL for unset */
    const char *help;
    const struct word *words; /* the choices, or the units from the smallest up */
    uint64_t least;           /* for a code, the most */
};

struct slice {
    const char *start;
    size_t length;
};

struct slice slice_trim(const char *start, size_t length);
/* In any letter case. */
bool slice_is(struct slice slice, const char *word);
PRINTF_LIKE(2, 3) void text_append(char text[TEXT_ROOM], const char *format, ...);

extern const struct word size_units[];
/* Finds the text among the words, in any letter case. */
bool word_parse(const struct word *word, struct slice text, uint64_t *value);

/* A string's field stays NULL if there is no memory for it. */
bool setting_parse(const struct setting *setting, const char *text, void *field);
/* Returns `text` or the field's own string, and "" when unset. */
const char *setting_show(const struct setting *setting, const void *field, char text[TEXT_ROOM]);
/* Appends what the setting takes, as the object of "use". */
void setting_show_valid(const struct setting *setting, char text[TEXT_ROOM]);
