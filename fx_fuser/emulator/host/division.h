// Lets integer division by zero go on, as on a GPU.
// There, x / 0 and INT_MIN / -1 give some value and the kernel goes on; inactive threads, which
// load zeros, rely on that. On x86 they trap, so a handler steps over the instruction.
#include <signal.h>
#include <ucontext.h>

namespace {

#ifdef __x86_64__
struct sigaction outer_handler;
thread_local bool is_launching;

// DIV and IDIV are: prefixes, F6 or F7, ModRM, perhaps SIB, perhaps a displacement.
const uint8_t* after_division(const uint8_t* code) {
  while ((*code & 0xfe) != 0xf6) ++code;
  const int mode = code[1] >> 6;
  int base = code[1] & 7;
  code += 2;
  if (mode == 3) return code;
  if (base == 4) base = *code++ & 7;
  return code + (mode == 1 ? 1 : mode == 2 || base == 5 ? 4 : 0);
}

// The dividend stays as the quotient and the remainder is 0, which is right for INT_MIN / -1.
void skip_division(int, siginfo_t*, void* context) {
  if (!is_launching) {
    sigaction(SIGFPE, &outer_handler, nullptr);  // another thread's fault, which now traps again
    return;
  }
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  const bool divides_bytes = code[0] == 0xf6 || ((code[0] & 0xf0) == 0x40 && code[1] == 0xf6);
  if (!divides_bytes) registers[REG_RDX] = 0;
  registers[REG_RIP] = reinterpret_cast<greg_t>(after_division(code));
}

struct HarmlessDivision {
  HarmlessDivision() {
    struct sigaction action = {};
    action.sa_sigaction = skip_division;
    action.sa_flags = SA_SIGINFO;
    is_launching = true;
    sigaction(SIGFPE, &action, &outer_handler);
  }

  ~HarmlessDivision() {
    sigaction(SIGFPE, &outer_handler, nullptr);
    is_launching = false;
  }
};
#else
struct HarmlessDivision {};
#endif

}  // namespace
