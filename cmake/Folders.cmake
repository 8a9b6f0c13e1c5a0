# Makes the library of one source folder, such as runtime/base, from the folder's .cc files.
# USES lists every folder whose headers it includes; tests/layout checks that against the sources.
# PUBLIC and PRIVATE list other libraries. EXCLUDE lists files that belong to another target.
function(add_folder_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;PUBLIC;PRIVATE;EXCLUDE")
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
  list(TRANSFORM arg_EXCLUDE PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  list(REMOVE_ITEM sources "" ${arg_EXCLUDE})
  string(REPLACE "/" "_" target ${folder})
  list(TRANSFORM arg_USES REPLACE "/" "_")
  add_library(${target} STATIC ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SUMMARYD_UNITY})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/runtime/include)
  target_link_libraries(${target} PUBLIC ${arg_USES} ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()
