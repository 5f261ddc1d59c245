/* Parses and shows each type of setting. */
#include "base/setting_value.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/settings.h"

// clang-format off
const struct word size_units[] = {
    {"B", 1}, {"K", KIB}, {"M", MIB}, {"G", KIB * MIB}, {"T", MIB * MIB}, {0},
    {"", 1}, {"byte", 1}, {"bytes", 1},
    {"KB", KIB}, {"MB", MIB}, {"GB", KIB * MIB}, {"TB", MIB * MIB},
    {"KiB", KIB}, {"MiB", MIB}, {"GiB", KIB * MIB}, {"TiB", MIB * MIB}, {0}};
// clang-format on

struct slice slice_trim(const char *start, size_t length) {
    for (; length && strchr(SPACES, *start); length--)
        start++;
    while (length && strchr(SPACES, start[length - 1]))
        length--;
    return (struct slice){start, length};
}

bool slice_is(struct slice slice, const char *word) {
    return strlen(word) == slice.length && !strncasecmp(slice.start, word, slice.length);
}

void text_append(char text[TEXT_ROOM], const char *format, ...) {
    size_t used = strlen(text);
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text + used, TEXT_ROOM - used, format, args);
    va_end(args);
}

bool word_parse(const struct word *word, struct slice text, uint64_t *value) {
    for (int ends = 0; ends < 2; word++) {
        if (!word->name) {
            ends++;
        } else if (slice_is(text, word->name)) {
            *value = word->value;
            return true;
        }
    }
    return false;
}

static bool parse_set(const struct word *words, const char *text, uint64_t *set) {
    bool any = false;
    *set = 0;
    while (*(text += strspn(text, "," SPACES))) {
        struct slice name = {text, strcspn(text, "," SPACES)};
        uint64_t member;
        if (!word_parse(words, name, &member))
            return false;
        *set |= member;
        text += name.length;
        any = true;
    }
    return any;
}

/* Reads digits and the spaces around them. */
static bool parse_digits(const char **text, uint64_t most, uint64_t *value) {
    char *end;
    *text += strspn(*text, SPACES);
    if (!isdigit((unsigned char)**text))
        return false;
    errno = 0;
    *value = strtoull(*text, &end, 10);
    *text = end + strspn(end, SPACES);
    return !errno && *value <= most;
}

static bool parse_code(struct slice text, uint64_t most, int *code) {
    char *end;
    uint64_t value = strtoull(text.start, &end, strncasecmp(text.start, "0x", 2) ? 10 : 16);
    *code = (int)value;
    return isdigit((unsigned char)*text.start) && end == text.start + text.length && value <= most;
}

/* By hand, since strtod() would follow the program's locale. */
static bool parse_quantity(const struct word *units, const char *text, uint64_t *value) {
    uint64_t whole;
    uint64_t unit;
    unsigned __int128 fraction = 0;
    uint64_t scale = 1;
    if (!parse_digits(&text, UINT64_MAX, &whole))
        return false;
    if (*text == '.')
        for (text++; isdigit((unsigned char)*text) && scale < UINT64_MAX / 10; text++, scale *= 10)
            fraction = fraction * 10 + (unsigned)(*text - '0');
    return word_parse(units, slice_trim(text, strlen(text)), &unit) &&
           !__builtin_mul_overflow(whole, unit, value) &&
           !__builtin_add_overflow(*value, (uint64_t)(fraction * unit / scale), value);
}

static bool parse_ports(const char *text, struct port_range *range) {
    uint64_t first;
    if (!parse_digits(&text, UINT16_MAX, &first))
        return false;
    uint64_t last = first;
    if (*text == '-') {
        text++;
        if (!parse_digits(&text, UINT16_MAX, &last) || !first)
            return false;
    }
    *range = (struct port_range){(uint16_t)first, (uint16_t)last};
    return !*text && first <= last;
}

bool setting_parse(const struct setting *setting, const char *text, void *field) {
    struct slice trimmed = slice_trim(text, strlen(text));
    const char *rest = text;
    uint64_t value = 0;
    bool good = false;
    switch (setting->type) {
    case STRING:
        good = true;
        *(char **)field = strndup(trimmed.start, trimmed.length);
        break;
    case SECRET:
        good = strlen(text) >= setting->least;
        *(char **)field = strdup(text);
        break;
    case SWITCH:
        good = word_parse(setting->words, trimmed, &value);
        *(bool *)field = value;
        break;
    case CHOICE:
        good = word_parse(setting->words, trimmed, &value);
        *(int *)field = (int)value;
        break;
    case SET:
        good = parse_set(setting->words, text, field);
        break;
    case NUMBER:
        good = parse_digits(&rest, INT_MAX, &value) && !*rest && value >= setting->least;
        *(int *)field = (int)value;
        break;
    case CODE:
        good = parse_code(trimmed, setting->least, field);
        break;
    case SIZE:
    case TIME:
        good = parse_quantity(setting->words, text, &value) && value >= setting->least;
        *(uint64_t *)field = value;
        break;
    case PORTS:
        good = parse_ports(text, field);
        break;
    }
    return good;
}

static void show_quantity(const struct word *units, uint64_t value, char text[TEXT_ROOM]) {
    while (units[1].name && value % units[1].value == 0)
        units++;
    text_append(text, "%" PRIu64 "%s", value / units->value, value ? units->name : "");
}

static void show_word(const struct word *word, uint64_t value, char text[TEXT_ROOM]) {
    while (word[1].name && word->value != value)
        word++;
    text_append(text, "%s", word->name);
}

const char *setting_show(const struct setting *setting, const void *field, char text[TEXT_ROOM]) {
    const struct port_range *ports = field;
    switch (setting->type) {
    case STRING:
        return *(char *const *)field ? *(char *const *)field : "";
    case SECRET:
        return *(char *const *)field ? "(hidden)" : "";
    case SWITCH:
        show_word(setting->words, *(const bool *)field, text);
        break;
    case CHOICE:
        show_word(setting->words, (uint64_t)(*(const int *)field), text);
        break;
    case SET:
        for (const struct word *word = setting->words; word->name; word++)
            if (word->value ? word->value & *(const uint64_t *)field : !*text)
                text_append(text, "%s%s", *text ? "," : "", word->name);
        break;
    case NUMBER:
    case CODE:
        if (*(const int *)field >= 0)
            text_append(text, "%d", *(const int *)field);
        break;
    case SIZE:
    case TIME:
        show_quantity(setting->words, *(const uint64_t *)field, text);
        break;
    case PORTS:
        if (ports->first)
            text_append(text, "%u", ports->first);
        if (ports->last > ports->first)
            text_append(text, "-%u", ports->last);
        break;
    }
    return text;
}

void setting_show_valid(const struct setting *setting, char text[TEXT_ROOM]) {
    bool quantity = setting->type == SIZE || setting->type == TIME;
    if (setting->type == SECRET)
        text_append(text, "%" PRIu64 " or more characters", setting->least);
    if (setting->type == CODE)
        text_append(text, "a number from 0 to %" PRIu64 ", in decimal or after 0x", setting->least);
    if (setting->type == NUMBER)
        text_append(text, "a whole number from %" PRIu64 " up", setting->least);
    if (setting->type == PORTS)
        text_append(text, "a port such as 7000 or a range such as 7000-7099");
    if (setting->type == SET)
        text_append(text, "a list of ");
    if (quantity)
        text_append(text, "a %s in ", setting->type == TIME ? "time" : "size");
    if (!setting->words)
        return;
    for (const struct word *word = setting->words; word->name; word++)
        text_append(text, "%s%s",
                    word == setting->words ? ""
                    : word[1].name         ? ", "
                                           : " or ",
                    word->name);
    if (quantity && setting->least) {
        text_append(text, ", at least ");
        show_quantity(setting->words, setting->least, text);
    }
}
