/* Runs AMX's instructions on a processor that lacks them, from the signal that each one raises. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static __thread struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } config;
static __thread union { uint16_t halves[32]; float floats[16]; } tiles[8][16];
static const int REGISTERS[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
enum { CONFIGURE = 0x490, ZERO = 0x493, STORE = 0x4B2, LOAD = 0x4B3, MULTIPLY = 0x5C2 };

static void require(int holds) { if (!holds) abort(); }

static float widened(uint16_t half) {
    union { uint32_t bits; float value; } number = {(uint32_t)half << 16};
    return number.value;
}

static void multiply(int y, int x, int w) {
    require(y != x && y != w && x != w && config.rows[y] == config.rows[x]);
    require(config.bytes[y] == config.bytes[w] && config.bytes[x] == 4 * config.rows[w]);
    for (int row = 0; row < config.rows[y]; row++)
        for (int k = 0; k < 2 * config.rows[w]; k++)
            for (int n = 0; n < config.bytes[y] / 4; n++)
                tiles[y][row].floats[n] +=
                    widened(tiles[x][row].halves[k]) * widened(tiles[w][k / 2].halves[2 * n + k % 2]);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    greg_t *state = ((ucontext_t *)context)->uc_mcontext.gregs, stride = 0;
    uint8_t *code = (uint8_t *)state[REG_RIP], *next = code + 5, *address = NULL;
    require(code[0] == 0xC4 && (code[1] & 31) == 2);
    int kind = code[3] << 4 | (code[2] & 3), mode = code[4] >> 6, tile = code[4] >> 3 & 7, base = code[4] & 7;
    if (mode != 3) {
        if (base == 4) {
            int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : state[REGISTERS[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        require(mode == 1 || (mode == 0 && base != 5));
        address = (uint8_t *)state[REGISTERS[base | (~code[1] >> 2 & 8)]] + (mode ? (int8_t)*next++ : 0);
    }
    state[REG_RIP] = (greg_t)next;
    if (kind == CONFIGURE) {
        address ? memcpy(&config, address, 64) : memset(&config, 0, 64);
        for (int i = 0; i < 16; i++)
            require(config.rows[i] <= 16 * (i < 8) && config.bytes[i] <= 64 * (i < 8) &&
                    !config.rows[i] == !config.bytes[i] && !config.reserved[i % 15]);
        return;
    }
    require(config.palette == 1 && config.rows[tile]);
    if (kind == MULTIPLY) return multiply(tile, base, ~code[2] >> 3 & 15);
    for (int row = 0; row < config.rows[tile]; row++)
        if (kind == ZERO) memset(&tiles[tile][row], 0, 64);
        else if (kind == LOAD) memcpy(&tiles[tile][row], address + row * stride, config.bytes[tile]);
        else if (kind == STORE) memcpy(address + row * stride, &tiles[tile][row], config.bytes[tile]);
        else abort();
}

void install(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}
