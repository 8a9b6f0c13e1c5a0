# A wheel gets the module and the binary. Anything else gets the binary and the C++ package.
if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION summaryd)
  if(SUMMARYD_PROGRAM)
    install(TARGETS summaryd RUNTIME DESTINATION summaryd/_bin)
  endif()
  install(DIRECTORY proto/summaryd/v1 DESTINATION summaryd/proto/summaryd)
  install(DIRECTORY dashboards/tensorboard/ DESTINATION summaryd/_numerics PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY dashboards/grafana DESTINATION summaryd/dashboards)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/summaryd)

install(TARGETS summaryd)
install(TARGETS summaryd_runtime EXPORT summarydTargets)
install(DIRECTORY runtime/include/ TYPE INCLUDE)
install(DIRECTORY proto/summaryd/v1 DESTINATION ${CMAKE_INSTALL_DATADIR}/summaryd/proto/summaryd)
install(EXPORT summarydTargets NAMESPACE summaryd:: DESTINATION ${package_dir})
write_basic_package_version_file(summarydConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/summarydConfig.cmake ${PROJECT_BINARY_DIR}/summarydConfigVersion.cmake
        DESTINATION ${package_dir})
