// LD_PRELOAD=libtftrt_ext_preload.so gives the ops to a program that has TensorFlow linked in.
//
// The ops cannot be preloaded themselves. They register as their library opens, and a preloaded
// library opens before the program's own initializers have set TensorFlow up. So this one opens
// them between those initializers and main(). Any other program, such as a shell, runs as it is.

#include <dlfcn.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

namespace {

using Main = int (*)(int, char**, char**);

constexpr char kOpRegistry[] = "_ZN10tensorflow10OpRegistry6GlobalEv";  // OpRegistry::Global()

Main program_main = nullptr;

// Why the program must not start, or null.
const char* OpenOps() {
  if (!dlsym(RTLD_DEFAULT, kOpRegistry)) {
    return std::strcmp(program_invocation_short_name, "tensorflow_model_server")
               ? nullptr
               : "it does not export TensorFlow's symbols. Use serving/Dockerfile.source";
  }
  Dl_info self;
  dladdr(&program_main, &self);
  std::string path = self.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "libtftrt_ext_ops.so");
  // A symbol that the program lacks is then an error now, and not during a request.
  return dlopen(path.c_str(), RTLD_NOW) ? nullptr : dlerror();
}

int MainWithOps(int count, char** arguments, char** environment) {
  if (const char* problem = OpenOps()) {
    std::fprintf(stderr, "tftrt_ext: cannot add the ops to %s: %s\n", arguments[0], problem);
    return 1;
  }
  return program_main(count, arguments, environment);
}

}  // namespace

// glibc's entry point, which runs the program's initializers and then calls main().
extern "C" int __libc_start_main(Main main, int count, char** arguments, Main init, void (*fini)(),
                                 void (*loader_fini)(), void* stack_end) {
  program_main = main;
  const auto start =
      reinterpret_cast<decltype(&__libc_start_main)>(dlsym(RTLD_NEXT, "__libc_start_main"));
  return start(MainWithOps, count, arguments, init, fini, loader_fini, stack_end);
}
