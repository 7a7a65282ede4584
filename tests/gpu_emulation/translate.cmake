# Rewrites the CUDA syntax of INPUT that a macro cannot express, and writes plain C++ to OUTPUT.
# If FAULT_FILE is given, it sets `correct` and `faulty`, and that text is replaced first.
file(READ ${INPUT} text)

if(FAULT_FILE)
  include(${FAULT_FILE})
  string(FIND "${text}" "${correct}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "${INPUT} no longer contains the text that ${FAULT_FILE} replaces")
  endif()
  string(REPLACE "${correct}" "${faulty}" text "${text}")
endif()

# kernel<T><<<grid, block>>>(
string(REGEX REPLACE "([a-z_0-9]+)(<[^<>;]*>)?([ \n]*)<<<([^;]*)>>>\\("
  "emulation::make_launcher(\"\\1\", [=](auto... arguments) { \\1\\2(arguments...); },\\3 \\4)(" text "${text}")
# extern __shared__ T name[];
string(REGEX REPLACE "extern __shared__ ([A-Za-z_:0-9]+) ([a-z_]+)\\[\\];"
  "auto* \\2 = reinterpret_cast<\\1*>(emulation::get_dynamic_shared_memory().data());" text "${text}")
# __shared__ T name[N];
string(REGEX REPLACE "__shared__ ([A-Za-z_:0-9]+) ([a-z_]+)([^;]*);"
  "auto& \\2 = emulation::get_shared_variable<\\1\\3>([] {});" text "${text}")
# asm volatile("text" : "=r"(output) : "r"(input) : "memory")
string(REGEX REPLACE " asm( volatile)?\\(" " emulation::execute_ptx(" text "${text}")
string(REGEX REPLACE "[:, \n\\\\]+\"[=+]?[rlfn]\"\\(" ", (" text "${text}")
string(REPLACE " : \"memory\")" ")" text "${text}")

if(INPUT MATCHES "\\.cu$")
  set(prologue "#include \"emulation/language.h\"\n")
endif()
file(WRITE ${OUTPUT} "${prologue}#line 1 \"${INPUT}\"\n${text}")
